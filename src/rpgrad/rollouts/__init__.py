"""Requests for rollouts and the batch of results, as plain arrays."""
