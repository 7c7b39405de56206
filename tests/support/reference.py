"""Small models, seeded batches, and plain PyTorch as the measure of what a swarm should compute."""

import torch
from torch import nn

FEATURES = 6


def make_model(seed=0, width=16):
    """It draws on no global random state, so threads can build models at once."""
    model = nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, 1))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.3, generator=generator)
    return model


def make_batch(seed, size):
    inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(dim=1, keepdim=True).sin()


def loss_of(model, seed, size):
    inputs, targets = make_batch(seed, size)
    like = next(model.parameters())
    return nn.functional.mse_loss(model(inputs.to(like)), targets.to(like))


def feed(model, optimizer, seed, size):
    """One turn of a user's training loop."""
    loss_of(model, seed, size).backward()
    optimizer.step(batch_size=size)
    optimizer.zero_grad()


def accumulate(model, batches):
    """Leave the sample-weighted mean gradient of the (seed, size) batches in `.grad`."""
    model.zero_grad()
    total = sum(size for _, size in batches)
    for seed, size in batches:
        (loss_of(model, seed, size) * size / total).backward()


def plain_training(model, optimizer, rounds, scheduler=None):
    """One optimizer step for each round's batches."""
    for batches in rounds:
        accumulate(model, batches)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model


def assert_close(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def assert_identical(first, *others):
    """Bit for bit, for models or for trees of tensors."""
    trees = [item.state_dict() if isinstance(item, nn.Module) else item for item in (first, *others)]
    assert others
    for tree in trees[1:]:
        torch.testing.assert_close(tree, trees[0], rtol=0, atol=0)
