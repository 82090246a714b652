"""Tuning of the parameters of a user-defined decision rule."""
