"""The optimizers, and the state that they keep equal across a swarm."""
