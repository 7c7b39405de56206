"""Pre-training's keys against plain PyTorch: Muon, decay, WSD, tokens, precision and a step's batch."""

import json
from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from collabopt import ConfigError
from collabopt.app.dashboard.outlook import stop_of
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.runs.schema import ScheduleSection
from collabopt.app.runs.training import build_engine, rate_factor
from collabopt.app.storage.changes import under
from collabopt.app.volunteer import trainer as trainer_module
from collabopt.app.volunteer.memory import Need, describe_helping
from collabopt.app.volunteer.trainer import Assignment, Trainer
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.state import checkpoint
from collabopt.optim.storage.checkpoints import Saved


def run_file(**sections):
    model, data = {"width": 16, "layers": 2, "heads": 2}, {"context": 16}
    fixed = {"version": 2, "name": "a", "task": "byte-lm", "model": model, "data": data, "codec": "none"}
    method = {"target_batch_size": 8, "min_peers": 1}
    return json.dumps(fixed | {"method": method, "aggregator": "mean"} | sections).encode()


def job_of(**sections):
    return Job(parse_run_file(run_file(**sections)))


class Stepped:
    """Stands where the swarm's optimizer would, and keeps what it is handed."""

    def __init__(self, job, folder, batch_size=None):
        options = {"data": None, "max_download": 1, "device": "cpu", "threads": 1, "run_file": b""}
        with torch.random.fork_rng():
            self.trainer = Trainer(job, Assignment(seat=folder, batch_size=batch_size, **options))
        self.batches, loss = [], job.loss
        job.loss = lambda model, batch: self.batches.append(batch) or loss(model, batch)
        self.trainer.step(self)

    def report(self, loss):
        self.loss = loss

    def step(self, **arguments):
        self.arguments = arguments
        self.gradients = [p.grad for p in self.trainer.model.parameters()]


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest_with_no_decay_on_norms_and_biases(swarm):
    job = job_of(optimizer={"name": "muon", "lr": 0.01, "weight_decay": 0.5})
    plain = deepcopy(model := job.build_model())
    kind, options = job.method()
    opt = swarm.join(model, job.build_optimizer(model), kind, batch_size_per_step=8, **options)
    hidden = [p for p in plain.blocks.parameters() if p.ndim == 2]
    groups = [{"params": [plain.embedding.weight, plain.output.weight]}]
    groups.append({"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0})
    reference = [
        torch.optim.Muon(hidden, 0.01, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95), weight_decay=0.5),
    ]
    for _, batch in zip(range(3), job.batches("a", 0, 8), strict=False):
        for each, steppers in (model, [opt]), (plain, reference):
            each.zero_grad()
            job.loss(each, batch).backward()
            for stepper in steppers:
                stepper.step()
    assert opt.local_epoch == 3
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("method", "written", "expected"),
    [
        ("diloco", {}, (0.8, (0.7, 0.95))),
        ("sparseloco", {}, (0.9, (0.7, 0.95))),
        ("sparseloco", {"momentum": 0.5}, (0.5, (0.7, 0.95))),
    ],
)
def test_muon_has_shorter_memories_under_local_steps(method, written, expected):
    job = job_of(method={"name": method}, optimizer={"name": "muon", **written}, codec="auto")
    muon, adamw, _ = job.build_optimizer(job.build_model()).param_groups
    assert (muon["momentum"], adamw["betas"]) == expected


def test_a_new_decay_spares_norms_and_biases_too():
    content = run_file(optimizer={"name": "muon"})
    job = Job(parse_run_file(content))
    saved = Saved(checkpoint.save(build_engine(job.run, job.build_model())), content)
    assert under(saved, content) is saved
    changed = under(saved, run_file(optimizer={"name": "muon", "weight_decay": 0.3}))
    assert [group["weight_decay"] for group in changed.state["run"]["optimizer"]["groups"]] == [0.3, 0.3, 0]
    with pytest.raises(ConfigError, match=r"optimizer\.decay_all is True"):
        under(saved, run_file(optimizer={"name": "muon", "decay_all": True}))


def test_only_torchs_default_optimizer_and_version_1_decay_everything():
    given = {"optimizer": {"weight_decay": 0.1}}
    assert [job_of(**each).run.optimizer.decay_all for each in ({}, given, given | {"version": 1})] == [
        True,
        False,
        True,
    ]


def test_wsd_holds_the_rate_until_its_last_part():
    schedule = ScheduleSection(name="wsd", warmup_epochs=2, final_factor=0, decay_fraction=0.4)
    factors = [rate_factor(schedule, 10, 1, step) for step in range(12)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0])


@pytest.mark.parametrize("method", [{"target_batch_size": 8}, {"name": "diloco", "sync_every": 1}], ids=str)
def test_the_rate_and_the_end_follow_the_tokens_however_large_the_rounds_are(swarm, method):
    sections = {"method": method | {"min_peers": 1}, "stop": {"tokens": "1.28e3"}}
    job = job_of(**sections, schedule={"name": "linear", "final_factor": 0}, optimizer={"lr": 0.01})
    kind, options = job.method()
    opt = swarm.join(model := job.build_model(), job.build_optimizer(model), kind, **options)
    rates = []
    for size in 8, 32, 20, 20:
        assert not job.run.ends_at(OptimizerHandle(opt).head)
        job.loss(model, job.trial_batch(size)).backward()
        opt.step(batch_size=size)
        rates.append(opt.param_groups[0]["lr"])
    assert job.run.ends_at(OptimizerHandle(opt).head)
    # A local step sets the next one's rate before its own round is committed.
    assert rates == pytest.approx(
        [0.01, 0.009, 0.005, 0.0025] if "name" in method else [0.009, 0.005, 0.0025, 0]
    )
    assert stop_of(run_file(**sections)) == (job.run.stop, 16)


def test_a_local_step_has_the_run_files_batch_whatever_fits_the_device(tmp_path):
    job = job_of(method="diloco", optimizer={"batch_size": 7})
    stepped = Stepped(job, tmp_path, batch_size=3)
    assert stepped.arguments == {"batch_size": 7}
    assert [len(batch["tokens"]) for batch in stepped.batches] == [3, 3, 1]
    plain = job.build_model()
    (loss := job.loss(plain, {"tokens": torch.cat([b["tokens"] for b in stepped.batches])})).backward()
    assert stepped.loss == pytest.approx(loss.item())
    assert_close(stepped.gradients, [p.grad for p in plain.parameters()])
    assert [job_of(method="diloco", version=n).run.optimizer.batch_size for n in (1, 2)] == [None, 32]


def test_layers_are_computed_again_if_one_sample_would_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "spare_host_bytes", lambda: 0)
    stepped = Stepped(job := job_of(), tmp_path)
    assert stepped.trainer.describe() == "batches of 1, gradient checkpointing"
    job.loss(plain := job.build_model(), stepped.batches[0]).backward()
    assert_close(stepped.gradients, [p.grad for p in plain.parameters()])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("auto", torch.float32)]
)
def test_the_computation_has_the_precision_and_the_update_its_size(swarm, tmp_path, precision, dtype):
    job = job_of(precision=precision, optimizer={"name": "sgd", "lr": 1})
    options = {"data": None, "max_download": 1, "device": "cpu", "threads": 1, "run_file": b""}
    with torch.random.fork_rng():
        trainer = Trainer(job, Assignment(seat=tmp_path, batch_size=8, **options))
    seen, plain = [], deepcopy(trainer.model)
    trainer.model.output.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
    trainer.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    kind, options = job.method()
    batch = next(job.batches(trainer.position.stream, 0, 8))
    trainer.step(swarm.join(trainer.model, trainer.optimizer, kind, **options))
    assert seen[1] == dtype and torch.equal(seen[0], batch["tokens"][:, :-1])
    job.loss(plain, batch).backward()
    step = plain.output.weight - trainer.model.output.weight
    assert (step - plain.output.weight.grad).norm() < 0.02 * step.norm()


@pytest.mark.parametrize(("reducers", "most"), [("volunteers", "3.7 GB"), ("trusted", "3.5 GB")])
def test_a_reachable_volunteer_is_told_how_much_it_may_hold_for_others(reducers, most):
    """Two snapshots of 512 MiB, a log of 24 bytes a value, and 256 MiB of inputs if it reduces."""
    model = torch.nn.ParameterList([torch.empty(10**8, device="meta")])
    [line] = describe_helping(job_of(reducers=reducers).run, model)
    assert f"up to {most} more" in line


@pytest.mark.parametrize(("method", "most"), [("collaborative", 20.0), ("diloco", 16.3)])
def test_a_frugal_trainer_needs_few_bytes_a_parameter_on_its_card(method, most):
    with torch.device("meta"):
        model = torch.nn.ParameterList(torch.empty(10**7) for _ in range(100))
    assert 4 + Need.of(job_of(method=method, codec="auto").run, model, frugal=True).device / 1e9 <= most


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"schedule": "wsd"}, "needs stop.epochs or stop.tokens"),
        ({"schedule": {"decay_fraction": 0.5}}, "belongs to wsd"),
        ({"optimizer": {"batch_size": 8}}, "is for local steps"),
        ({"precision": "bf32"}, "the choices are auto, bf16"),
        ({"task": "causal-lm", "model": {"name": "a/b", "lora": True, "from_scratch": True}}, "Keep one"),
        (
            {
                "task": "image-classification",
                "model": {},
                "data": {"bring": "a", "classes": 2},
                "stop": {"tokens": 9},
            },
            "has no tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_cannot_work_are_refused(sections, message):
    with pytest.raises(ConfigError, match=message):
        job_of(**sections)
