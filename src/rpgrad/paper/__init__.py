"""Reproduction of the experiments in the paper and its companion paper."""
