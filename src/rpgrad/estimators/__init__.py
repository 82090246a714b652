"""Gradient and value estimators, which assign a weight to each step of a batch."""
