"""The loss and its pieces."""
