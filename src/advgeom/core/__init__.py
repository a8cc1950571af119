"""What every analysis stands on: running a user's model, checking input, and storing results."""
