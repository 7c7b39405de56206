"""One run's membership, rounds and history, over any transport and clock."""
