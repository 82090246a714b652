"""Worker processes (loky), clusters (Ray) and JAX devices."""
