"""Stored runs, and the reports, exports and sweeps that are built on them."""
