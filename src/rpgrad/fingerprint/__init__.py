"""Digests of the user's code and data, which tell whether a stored result or a compiled program still applies."""
