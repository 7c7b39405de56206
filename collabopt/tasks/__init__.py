"""Things to train: the built-in tasks, their data, and what a task of your own builds on."""
