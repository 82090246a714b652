"""Resolution of the user's `env` argument to a simulator."""
