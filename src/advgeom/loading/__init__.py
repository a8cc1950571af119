"""Finding the model that a user names, with its weights, and matching a data set to it."""
