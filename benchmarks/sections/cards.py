"""Whether large models would fit a 24 GB card, from bytes that are counted without one."""

import json
import tempfile
import threading
import weakref
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.figures import at_most, table
from collabopt import Peer
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.volunteer.devices import recompute_layers
from collabopt.app.volunteer.trainer import Assignment, Trainer
from tests.devices.stand_in import StandIn

LIMIT = 600
CARD, CONTEXT, ROUNDS = 24e9, 2048, 3
METHODS = {"collaborative": {"target_batch_size": 2}, "diloco": {"sync_every": 2}}
SMALL = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
LARGE = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}


class Meter:
    """The most bytes that the tensors which it is shown hold at once."""

    def __init__(self):
        self.held = self.peak = 0
        self._seen = weakref.WeakSet()

    def note(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(values):
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class MeteredCard(StandIn):
    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def call(self, function, arguments, options):
        result = super().call(function, arguments, options)
        for storage in _storages(result):
            if vars(storage).get("home") == self.device:
                self.meter.note(storage)
        return result


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result, given = function(*arguments, **options or {}), _storages([arguments, options])
        for storage in _storages(result):
            if not any(storage is old for old in given):
                self.meter.note(storage)
        return result


def _peak(method, layers, *, crowded):
    """A volunteer's parameters, and its peak on the stand-in for a card. Its batches take no memory."""
    sections = {"model": {"width": 512, "layers": layers}, "data": {"context": 1}, "precision": "fp32"}
    sections |= {"method": {"name": method, "min_peers": 2, **METHODS[method]}, "codec": "int8"}
    sections |= {"optimizer": {"batch_size": 1}} if method == "diloco" else {}
    run = parse_run_file(json.dumps({"version": 2, "name": "card", "task": "byte-lm", **sections}).encode())
    parameters = sum(parameter.numel() for parameter in Job(run).build_model().parameters())

    def train(peer, device):
        given = {"run_file": b"", "data": None, "max_download": 1, "threads": 1, "batch_size": 1}
        trainer = Trainer(
            job := Job(run), Assignment(seat=Path(tempfile.mkdtemp(dir=folder)), device=device, **given)
        )
        kind, options = job.method()
        with kind(
            trainer.model, trainer.optimizer, peer=peer, run_id="card", **options, **trainer.options
        ) as opt:
            while opt.local_epoch < ROUNDS:
                trainer.step(opt)
            ended.wait()

    with tempfile.TemporaryDirectory() as folder, MeteredCard() as card, Peer() as first:
        card.free_bytes, ended = parameters * (20 if crowded else 100), threading.Barrier(2)
        with Peer(initial_peers=first.addresses) as second:
            (other := threading.Thread(target=train, args=(second, "cpu"), daemon=True)).start()
            train(first, str(card.device))
            other.join()
    return parameters, card.meter.peak


def _bytes_a_parameter(method, *, crowded):
    """Between two sizes, since a codec's working memory is the same for both."""
    (few, low), (many, high) = (_peak(method, layers, crowded=crowded) for layers in (3, 6))
    return (high - low) / (many - few)


def llama(sizes, *, lora):
    import peft
    import transformers

    build = transformers.AutoModelForCausalLM.from_config
    model = build(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16 if lora else torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model


def _model(sizes, *, lora):
    """At its full size, in tensors that hold no values: one sample in bf16, with gradient checkpointing."""
    with torch.device("meta"):
        model = llama(sizes, lora=lora)
    with FakeTensorMode():
        for module in model.modules():
            for held in module._parameters, module._buffers:
                for name, old in held.items():
                    if old is not None:
                        held[name] = new = torch.empty(
                            old.shape, dtype=old.dtype, requires_grad=old.requires_grad
                        )
                        new.grad = torch.empty_like(new) if new.requires_grad else None
        recompute_layers(model)
        with Allocations() as batch:
            tokens = torch.zeros(1, CONTEXT, dtype=torch.long)
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
    return {
        "trained": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "frozen_bytes": sum(p.numel() * p.element_size() for p in model.parameters() if not p.requires_grad),
        "batch_bytes": batch.meter.peak,
    }


def measure(quick):
    whole, lora = _model(SMALL, lora=False), _model(LARGE, lora=True)
    cases = [(f"1.1B Llama, `{method}`", whole, method, True) for method in METHODS]
    cases.append(("7B Llama, LoRA of rank 16", lora, "collaborative", False))
    return {
        name: model | {"each": _bytes_a_parameter(method, crowded=crowded)}
        for name, model, method, crowded in cases
    }


def _total(case):
    return case["trained"] * case["each"] + case["frozen_bytes"] + case["batch_bytes"]


def render(result):
    rows = [
        [
            name,
            f"{case['trained'] / 1e6:,.0f}M",
            f"{case['each']:.1f}",
            *(f"{size / 1e9:.1f} GB" for size in (case["frozen_bytes"], case["batch_bytes"], _total(case))),
        ]
        for name, case in result.items()
    ]
    return table(
        ["Model", "Trained parameters", "Bytes for each", "Frozen base", "One sample", "In all"], rows
    )


def targets(result):
    return [
        at_most(f"On paper, a card's memory for the {name}", _total(case) / 1e9, CARD / 1e9, "{:.1f} GB")
        for name, case in result.items()
    ]
