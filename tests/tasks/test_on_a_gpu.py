"""Each task as `join` trains it on a card, with the run's state then evaluated on the CPU."""

import pytest
import torch

from collabopt.app.volunteer.trainer import Trainer
from tests.codecs.codec_cases import needs_cuda
from tests.devices.test_volunteer import assignment
from tests.support.hub import FROM_HUB
from tests.support.jobs import job_for
from tests.tasks.test_formats import write
from tests.tasks.test_task_data import pictures

pytestmark = [pytest.mark.gpu, needs_cuda]

TASKS = {
    "bytes": ("byte-lm", {"model": {"width": 32, "layers": 1, "heads": 2}, "data": {"context": 16}}),
    "whole": ("causal-lm", {"model": {"name": "someone/tiny"}, "data": FROM_HUB}),
    "lora": ("causal-lm", {"model": {"name": "someone/tiny", "lora": {"rank": 4}}, "data": FROM_HUB}),
    "images": ("image-classification", {"data": {"bring": "pets", "classes": ["cat", "dog"], "size": 8}}),
}
RECIPES = {
    "collaborative-fp16": ({"name": "collaborative", "target_batch_size": 8}, "adamw", "fp16"),
    "collaborative-fp32": ({"name": "collaborative", "target_batch_size": 8}, "muon", "fp32"),
    "diloco": ({"name": "diloco", "sync_every": 3}, "muon", "auto"),
    "sparseloco": ({"name": "sparseloco", "sync_every": 3}, "adamw", "auto"),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS)
def test_it_learns(hub, swarm, tmp_path, task, recipe):
    (name, sections), (method, optimizer, precision) = TASKS[task], RECIPES[recipe]
    optimizer = {"name": "adamw" if task == "images" else optimizer, "lr": 0.01}  # Muon takes no convolution
    job = job_for(
        name,
        own=write(tmp_path / "pets", pictures()) if task == "images" else None,
        version=2,
        method={**method, "min_peers": 1},
        optimizer=optimizer | ({"batch_size": 8} if "sync_every" in method else {}),
        precision=precision,
        **sections,
    )
    with torch.random.fork_rng(devices=[]):
        trainer = Trainer(job, assignment(tmp_path, "cuda:0", batch_size=8))
    kind, options = job.method()
    opt = swarm.join(job.shared(trainer.model), trainer.optimizer, kind, **options, **trainer.options)
    losses = []
    while opt.local_epoch < 30:
        losses.append(trainer.step(opt))
    assert sum(losses[-8:]) < sum(losses[:8])
    on_the_card = job.held_out_loss(trainer.model)
    assert job.held_out_loss(trainer.model.cpu()) == pytest.approx(on_the_card, rel=0.02, abs=0.01)
