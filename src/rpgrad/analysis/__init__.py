"""Monte Carlo estimates and diagnostics for a fixed policy."""
