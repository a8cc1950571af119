"""The evaluation of one classifier, which `audit` and `compare` share."""
