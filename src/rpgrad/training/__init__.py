"""The settings, the training loop and the final evaluation."""
