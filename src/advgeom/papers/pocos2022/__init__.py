"""Pócoš, Bečková and Farkaš (2022): its experiments, claims and figures."""
