"""What the peers train. A workload is built in its worker, from the peer's index."""

import time

import torch
from torch import nn

COLUMNS = 500
LARGEST_LAYER = 1_000_000


class Synthetic:
    """Matrices with a fixed random gradient. A sleep stands in for an accelerator's forward and backward."""

    batch_size = 1
    scheduler = None

    def __init__(self, index, parameters, step_seconds=0.0, layers=None, optimizer=torch.optim.SGD):
        layers = layers or max(10, parameters // LARGEST_LAYER)
        torch.manual_seed(0)
        rows = parameters // layers // COLUMNS
        self.model = nn.Sequential(*(nn.Linear(COLUMNS, rows, bias=False) for _ in range(layers)))
        torch.manual_seed(1 + index)
        self.gradients = [torch.randn_like(parameter) for parameter in self.model.parameters()]
        self.busy_seconds = 0.0
        self._step_seconds, self._optimizer = step_seconds, optimizer

    def optimizer(self, parameters):
        optimizer = self._optimizer(parameters, lr=1e-3)
        optimizer.register_step_pre_hook(lambda *_: self._begin())
        optimizer.register_step_post_hook(lambda *_: self._end())
        return optimizer

    def backward(self):
        self._begin()
        if self._step_seconds:
            time.sleep(self._step_seconds)
        for parameter, gradient in zip(self.model.parameters(), self.gradients, strict=True):
            parameter.grad = gradient
        self._end()

    def _begin(self):
        self._began = time.monotonic()

    def _end(self):
        self.busy_seconds += time.monotonic() - self._began
