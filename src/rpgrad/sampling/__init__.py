"""The samplers, which turn requests into batches."""
