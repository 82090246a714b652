"""The interface of compiled envs, and the built-in problems."""
