"""The off-policy learner: an actor-critic that refits a Q-function on all earlier steps."""
