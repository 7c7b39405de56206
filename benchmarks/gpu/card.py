"""`join`'s trainer on the models that are said to fit 24 GB, with the rest of the card taken."""

import json
import logging
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.figures import seconds, table
from benchmarks.gpu.pairs import LOOPBACK
from benchmarks.gpu.workload import peak_bytes
from benchmarks.sections.cards import CARD, CONTEXT, LARGE, SMALL, llama
from collabopt import Peer
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.runs.adapters import adapters_of
from collabopt.app.volunteer.trainer import Assignment, Trainer

ROUNDS = 2
"""The second is the first with both a residual and the optimizer's moments."""
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
CASES = {
    "1.1B Llama, `collaborative`": (SMALL, False, {"name": "collaborative", "target_batch_size": 1}),
    "1.1B Llama, `diloco`": (SMALL, False, {"name": "diloco", "sync_every": 1}),
    "7B Llama, LoRA of rank 16": (LARGE, True, {"name": "collaborative", "target_batch_size": 1}),
}


class RandomLlama(Job):
    """It reads the built-in text, so nothing is downloaded."""

    def __init__(self, device, sizes, lora, method):
        run = {"version": 2, "name": "card", "task": "byte-lm", "codec": "int8", "data": {"context": CONTEXT}}
        run |= {"method": method | {"min_peers": 1}}
        run |= {"optimizer": {"batch_size": 1}} if method["name"] == "diloco" else {}
        super().__init__(parse_run_file(json.dumps(run).encode()))
        self._where, self._sizes, self._lora = device, sizes, lora

    def build_model(self, base=None):
        with torch.device(self._where):
            return llama(self._sizes, lora=self._lora)

    def shared(self, model):
        return adapters_of(model, torch.zeros(1)) if self._lora else model

    def loss(self, model, batch):
        tokens = batch["tokens"][:, :-1].to(self._where)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _train(device, *case):
    logging.getLogger("collabopt").setLevel(logging.ERROR)
    real, job = device != "cpu", RandomLlama(device, *case)
    # This process's CUDA context counts against the 24 GB too.
    spare = torch.cuda.mem_get_info()[1] - int(CARD) if real else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device=device)
    given = {"run_file": b"", "data": None, "max_download": 1, "threads": torch.get_num_threads()}
    kind, options = job.method()
    with tempfile.TemporaryDirectory() as folder, Peer(host_maddrs=LOOPBACK) as peer:
        trainer = Trainer(job, Assignment(seat=Path(folder), device=device, batch_size=None, **given))
        options |= {"peer": peer, "run_id": "card", **trainer.options}
        peak_bytes(kind_of_device := torch.device(device).type)  # fitting the batch has filled the card
        with kind(job.shared(trainer.model), trainer.optimizer, **options) as opt:
            while opt.local_epoch < ROUNDS:
                began = time.monotonic()
                trainer.step(opt)
            took = time.monotonic() - began
    peak = peak_bytes(kind_of_device) - ballast.nbytes
    return [trainer.describe(), f"{peak / 1e9:.1f} GB", seconds(took)]


def measure(device):
    if device == "cuda" and torch.cuda.get_device_properties(0).total_memory < CARD:
        return "Not measured: this card has less than 24 GB."
    where, rows = "cuda:0" if device == "cuda" else device, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (sizes, *rest) in CASES.items():
            rows.append(
                [name, *pool.submit(_train, where, sizes if where != "cpu" else TINY, *rest).result()]
            )
    return table(["Model", "Trains with", "GPU peak", "A step and its round"], rows)
