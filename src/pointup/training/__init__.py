"""Training data, losses, and the loop that turns a recipe into a model."""
