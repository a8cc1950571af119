"""The threat model: which perturbations are allowed, and how their size is measured."""
