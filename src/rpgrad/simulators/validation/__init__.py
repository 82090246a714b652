"""Checks that an env satisfies the assumptions of the estimators."""
