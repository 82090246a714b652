"""Policy modules, action distributions and actors."""
