"""A replica's state: where its tensors are, and the one format that downloads and checkpoints share."""
