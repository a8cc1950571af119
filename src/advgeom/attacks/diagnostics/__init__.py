"""Whether an attack's numbers can be trusted: tests for gradient masking, and calibration."""
