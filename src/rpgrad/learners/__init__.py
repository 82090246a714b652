"""Learning algorithms, and the policy from which they start."""
