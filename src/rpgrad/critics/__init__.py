"""Value functions that serve as control variates."""
