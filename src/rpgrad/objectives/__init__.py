"""What is maximised, and the distributions of the random horizon."""
