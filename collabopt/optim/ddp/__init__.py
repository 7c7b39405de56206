"""A node of several ranks as one peer of a swarm."""
