"""Ahead-of-time compilation of JAX functions, and its caches."""
