"""What the ranks of one node do together. It knows `torch.distributed`, and nothing of the swarm."""
