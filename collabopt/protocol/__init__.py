"""What peers say to each other and what it means. Pure: no network, clock or tensors."""
