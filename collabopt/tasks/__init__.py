"""Things to train: a small byte-level transformer, and its text."""
