"""A run file at work on this machine: its downloads, model, batches and result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from collabopt._util.phases import phase
from collabopt.app.runs.card import Provenance, model_card
from collabopt.app.runs.data import LazyFiles, RunData
from collabopt.app.runs.schema import RunFile
from collabopt.errors import ConfigError
from collabopt.tasks.base import Batch, Files, Split
from collabopt.tasks.causal_lm import CausalLanguageModel
from collabopt.tasks.data.parts import Batcher, ReadingTask
from collabopt.tasks.data.sources import Shelf
from collabopt.tasks.downloads import Download
from collabopt.tasks.registry import find_task

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

MAX_DOWNLOAD = MAX_CACHE = 10**10
MOST_LISTED = 10
LOOKING_BYTES = 5 * 10**7
"""The most that a dry run downloads."""
_HELD_OUT_BATCH, _HELD_OUT_TOKENS = 8, 1024
_WHO_SEES = {
    "trusted": "only the owner's trusted peers see yours",
    "volunteers": "other volunteers may see and average parts of yours, and so do the owner's trusted peers",
}
_CARRYING = ". A peer that accepts connections also uploads results for others, unless it has --no-reduce"


@dataclass(frozen=True)
class Description:
    """What a volunteer is told before anything is downloaded."""

    trains: str
    method: str
    data: str
    downloads: tuple[Download, ...]
    reducers: str = "trusted"
    limit: int | None = None
    """The most that is fetched, if the data comes shard by shard."""
    carries: bool = False

    def lines(self) -> list[str]:
        downloads = []
        for source, group in groupby(self.downloads, lambda file: file.source):
            if len(files := list(group)) > MOST_LISTED:
                downloads.append(
                    f"{len(files):,} files from {source} ({decimal(sum(f.size for f in files))})"
                )
            else:
                downloads += [
                    f"{f.name} from {source} ({decimal(f.size)}{', cached' * f.cached})" for f in files
                ]
        if self.limit is not None:
            downloads.append(f"only the shards that this peer is given, and {decimal(self.limit)} at most")
        opening = [f"Trains: {self.trains}", f"Method: {self.method}", f"Data: {self.data}"]
        opening.append(f"Gradients: {_WHO_SEES[self.reducers]}{_CARRYING * self.carries}")
        return opening + [f"Downloads: {line}" for line in downloads or ["nothing"]]


class Job:
    """Everything that a training loop needs from a run file. Nothing is fetched until it is used.

        job = Job(run)
        model = job.build_model()
        kind, options = job.method()
        inner = job.build_optimizer(model)
        opt = kind(job.shared(model), inner, peer=peer, run_id=peer.run_id, **options)
        for batch in job.batches(peer.peer_id, position=0, size=8):
            job.loss(model, batch).backward()
            opt.step(batch_size=8)
            opt.zero_grad()

    Args:
        data: the volunteer's own file or folder.
        max_download: the most bytes that the run may make this machine fetch.
        max_cache: the most bytes of shards that are kept.
    """

    def __init__(
        self,
        run: RunFile,
        *,
        data: Path | None = None,
        max_download: int = MAX_DOWNLOAD,
        max_cache: int = MAX_CACHE,
    ) -> None:
        self.run = run
        with phase("Loading the run's task"):
            self._task = task = find_task(run.task)(run.model, run.data)
        if isinstance(task, ReadingTask):
            task.version, task.counts_tokens = run.version, run.stop.tokens is not None
        self._max_download = max_download
        self._max_cache = max_cache
        self.data = RunData(run, task, data, self._files_for_data, self._shelf)

    @phase("Looking up the run's files")
    def describe(self) -> Description:
        """It asks the hub for sizes, and downloads none of the files."""
        self._check_limit(*self._model_downloads, *self.data.needed_at_once)
        source = self.data.source
        return Description(
            self._task.describe(),
            _describe_method(self.run),
            source.describe(self._task.built_in_data),
            (*self._model_downloads, *source.downloads),
            self.run.reducers,
            self._max_download if source.downloads and self.data.is_sharded else None,
            carries=self.run.duty != "none",
        )

    @cached_property
    def _model_downloads(self) -> tuple[Download, ...]:
        return tuple(self._task.downloads())

    def _check_limit(self, *downloads: Download) -> None:
        # Cached files count too, so that a restart cannot be used to fetch the next instalment.
        if (total := sum(file.size for file in downloads)) > self._max_download:
            raise ConfigError(
                f"Run {self.run.name!r} needs {decimal(total)} of downloads, and the limit is "
                f"{decimal(self._max_download)}. If you accept that, raise --max-download."
            )

    @cached_property
    def _lazy_files(self) -> Files:
        self._check_limit(*self._model_downloads)
        return LazyFiles(self._model_downloads)

    @cached_property
    def _model_files(self) -> Files:
        return dict(self._lazy_files)

    def _files_for_data(self) -> Files:
        self._check_limit(*self._model_downloads, *self.data.needed_at_once)
        return self._lazy_files if isinstance(self._task, ReadingTask) else self._model_files

    def _shelf(self) -> Shelf:
        return Shelf(self._max_download - sum(file.size for file in self._model_downloads), self._max_cache)

    def load_data(self) -> Split:
        """Fetch the run's files, and read all the data at once. It must fit in memory."""
        dict(self._files_for_data())  # fetches them
        return self.data.whole

    def build_model(self, base: torch.dtype | None = None) -> nn.Module:
        """On the CPU, in training mode, with first weights that follow from the run file alone.

        `base` is the type of weights that each peer keeps to itself, by default as `precision` says.
        """
        return self._build(self._model_files, base, outline=False)

    def fetches_to_look(self) -> int:
        """The bytes that `outline` and `data.check` would download."""
        is_hubs = isinstance(self._task, CausalLanguageModel)
        model = [
            file for file in self._model_downloads if not (is_hubs and file.name.endswith(".safetensors"))
        ]
        if (size := sum(file.size for file in model if not file.cached)) > LOOKING_BYTES:
            return size
        return size + sum(file.size for file in self.data.first_files if not file.cached)

    def outline(self, base: torch.dtype | None = None) -> nn.Module:
        """A model that shows its size, for which no weights are fetched."""
        return self._build(self._lazy_files, base, outline=True)

    @phase("Loading the model")
    def _build(self, files: Files, base: torch.dtype | None, *, outline: bool) -> nn.Module:
        import torch

        base = base or {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.run.precision)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.run.seed)
            if isinstance(self._task, CausalLanguageModel):
                return self._task.build(files, base if self.keeps_base else None, outline=outline).train()
            return self._task.build_model(files).train()

    @property
    def has_adapters(self) -> bool:
        return isinstance(self._task, CausalLanguageModel) and self._task.model.lora is not None

    @property
    def keeps_base(self) -> bool:
        """Whether frozen weights stay out of the run's state. Version 1's states hold them."""
        return self.has_adapters and self.run.version > 1

    def base_mark(self) -> dict[str, Tensor]:
        """What stands for the frozen weights that a state lacks."""
        from collabopt.app.runs.adapters import BASE, fingerprint_of

        if not self.keeps_base:
            return {}
        with phase("Checking the model's weights"):
            files = (path for name, path in self._model_files.items() if name.endswith(".safetensors"))
            return {BASE: fingerprint_of(files)}

    def shared(self, model: nn.Module) -> nn.Module:
        """The part of the model that the run's state covers, for the swarm's optimizer."""
        from collabopt.app.runs.adapters import adapters_of

        return adapters_of(model, *self.base_mark().values()) if self.keeps_base else model

    def check_base(self, frozen: Mapping[str, Tensor]) -> None:
        for name, ours in self.base_mark().items():
            if name in frozen and not ours.equal(frozen[name].cpu()):
                raise ConfigError(
                    f"Run {self.run.name!r} was begun on other weights of {dict(self.run.model)['name']} "
                    "than the hub gives now. Its owner must set model.revision to the commit of those."
                )

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        from collabopt.app.runs.training import build_optimizer

        return build_optimizer(self.run, model)

    def method(self) -> tuple[type[Any], dict[str, Any]]:
        """The swarm optimizer's class, and the keyword arguments that the run file decides."""
        from collabopt.app.runs.training import method_of

        return method_of(self.run)

    def batches(self, stream: str, position: int, size: int) -> Iterator[Batch]:
        """Batches without end. `position` counts samples, so a stream resumes exactly, at any batch size.

        Of data that is read in parts, each part's last batch may be short.
        """
        if position < 0 or size < 1:
            raise ConfigError(f"A stream cannot start at sample {position} with batches of {size}.")
        batcher = Batcher(self.data.stream(stream, position))
        return (batcher.take(size)[1] for _ in count())

    def trial_batch(self, size: int) -> Batch:
        """One that needs as much memory as any of its size."""
        task = self._task
        return (
            task.trial_batch(size) if isinstance(task, ReadingTask) else next(self.batches("trial", 0, size))
        )

    def weight(self, size: int, batch: Batch) -> float:
        """A batch's weight in the mean."""
        return self._task.weight(size, batch) if isinstance(self._task, ReadingTask) else float(size)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        device = next(model.parameters()).device
        return self._task.loss(model, {name: tensor.to(device) for name, tensor in batch.items()})

    def held_out_loss(self, model: nn.Module) -> float:
        """The mean loss on evenly spaced samples that nobody trains on: the same ones every time."""
        import torch

        samples = self.data.parts.held_out
        wanted = min(self.run.data.held_out_samples, len(samples))
        chosen = [number * len(samples) // wanted for number in range(wanted)]
        size = max(min(_HELD_OUT_TOKENS // getattr(self.run.data, "context", 1), _HELD_OUT_BATCH), 1)
        total = weights = 0.0
        was_training = model.training
        try:
            model.eval()
            for part in (chosen[start : start + size] for start in range(0, wanted, size)):
                weights += (weight := self.weight(len(part), batch := samples.take(part)))
                with torch.no_grad():
                    total += float(self.loss(model, batch)) * weight
            return total / weights
        finally:
            model.train(was_training)

    def load_weights(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Give the model the run's weights. `state` is an optimizer's `state_dict()["run"]`."""
        from collabopt.app.runs.adapters import BASE
        from collabopt.app.runs.export import load_weights

        self.check_base(frozen := state.get("frozen", {}))
        rest = {name: tensor for name, tensor in frozen.items() if name != BASE}
        load_weights(model, {**state, "frozen": rest}, self.run.name, keeps_base=self.keeps_base)

    def check_export(self, path: Path, *, adapter: bool) -> None:
        if adapter and not self.has_adapters:
            raise ConfigError(
                f"Run {self.run.name!r} trains no LoRA, so it has no adapter. Leave out --adapter."
            )
        if adapter and path.suffix.lower() == ".safetensors":
            raise ConfigError(f"An adapter is a folder, with its settings. Name one in place of {path}.")

    def export(
        self,
        state: Mapping[str, Any],
        path: Path,
        *,
        adapter: bool = False,
        dtype: str = "fp32",
        provenance: Provenance | None = None,
    ) -> None:
        """Write the run's weights to a new .safetensors file, or to a new folder in the task's own layout.

        With `provenance`, a folder gets a model card.
        """
        from collabopt.app.runs.export import DTYPES, cast, new_path, save_weights

        self.check_export(path, adapter=adapter)
        with new_path(path) as draft:
            model = self.build_model(None if adapter else DTYPES[dtype])
            self.load_weights(model, state)
            model = model if adapter else self._task.finish(model)
            if dtype != "fp32":
                cast(model, dtype, trained_only=adapter)
            if path.suffix.lower() == ".safetensors":
                save_weights(model, draft, self.run)
                return
            draft.mkdir()
            if not self._task.save(model, self._model_files, draft):
                save_weights(model, draft / "model.safetensors", self.run)
            if provenance is not None and (adapter or not (draft / "README.md").exists()):
                words = self._task.describe(), _describe_method(self.run)
                (draft / "README.md").write_text(
                    model_card(self.run, *words, provenance, adapter=adapter), "utf-8"
                )


def _describe_method(run: RunFile) -> str:
    end = f"for {run.stop.describe()}" if run.stop.describe() else "with no end"
    codec = f", codec {run.codec}" if run.codec else ""
    details = f"{run.optimizer.name} at {run.optimizer.lr:g}{codec}, aggregator {run.aggregator}"
    return f"{run.method.describe()}, {end} ({details})"
