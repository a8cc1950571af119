"""Paiton et al. (2020): its experiments, claims and figures."""
