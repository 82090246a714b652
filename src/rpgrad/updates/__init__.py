"""Update rules, which convert a gradient estimate to new parameters."""
