"""From a stranger's bytes to a checked `RunFile`, or to every fault with its line."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from collabopt.admission.credentials import is_script
from collabopt.app.runs.document import Document, Place, read_document
from collabopt.app.runs.schema import (
    DEFAULTS,
    LOCAL_BATCH,
    METHODS,
    OPTIMIZERS,
    VERSION,
    Evaluation,
    RunFile,
    ScheduleSection,
    Stop,
)
from collabopt.config import Config
from collabopt.errors import ConfigError
from collabopt.optim.methods import MethodSection
from collabopt.tasks.data.text import decode
from collabopt.tasks.fields import nearest
from collabopt.tasks.registry import find_task

MAX_BYTES = 1 << 16

Fault = tuple[Place, str]
_SYNONYMS = {
    "learning_rate": "lr",
    "batch_size": "target_batch_size",
    "scheduler": "schedule",
    "warmup": "warmup_epochs",
    "dataset": "hub",
    "steps": "epochs",
    "max_steps": "epochs",
    "seq_len": "context",
    "max_length": "context",
    "block_size": "context",
    "r": "rank",
    "type": "name",
    "dtype": "precision",
    "eval_steps": "every",
}
"""What other tools call our keys."""
_SHAPES = {
    "model_type": "it is a section, with keys of its own indented below it",
    "tuple_type": "it is a list, such as [a, b]",
    "string_type": "it is a single value",
    "int_parsing": "it is a whole number, such as 1000",
    "int_type": "it is a whole number, such as 1000",
    "float_parsing": "it is a number, such as 0.001 or 1e-3",
    "float_type": "it is a number, such as 0.001 or 1e-3",
    "bool_parsing": "it is true or false",
    "bool_type": "it is true or false",
}
_short = reprlib.Repr()
_short.maxstring, _short.maxlevel = 80, 2
shown = _short.repr


def read_run_file(path: Path | str) -> bytes:
    """The bytes that an owner signs. An oversized file is not read to its end."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Name a run file, in YAML.") from None
    _check_size(content, str(path))
    return content


def parse_run_file(content: bytes, origin: str = "The run file") -> RunFile:
    """Check all of a run file, without using the network. `origin` names it in messages."""
    if is_script(content):
        raise ConfigError(
            f"{origin} names no model: the run is hosted by a Python script, and needs its owner's script.\n"
            "Run that script, which joins with collabopt.Peer.from_invite(INVITE) and then holds the weights."
        )
    _check_size(content, origin)
    document = read_document(decode(content, origin), origin)
    run = _validate(document, _version_of(document))
    if run.version == 1 and run.codec == "auto":
        cause = "The codec auto needs `version: 2`, in which method.min_peers is 3 unless it is set."
        raise document.error((("codec",), cause))
    if run.version == 1 and run.reducers != "trusted":
        cause = "Version 1 promises that only trusted peers see a gradient. `reducers` needs `version: 2`."
        raise document.error((("reducers",), cause))
    if run.version > 1 and "reducers" not in document.values and not run.data.bring:
        run = run.model_copy(update={"reducers": "volunteers"})
    if run.schedule.name != "constant" and not run.stop.describe():
        cause = f"A {run.schedule.name} schedule needs stop.epochs or stop.tokens."
        raise document.error((("schedule", "name"), cause))
    if run.schedule.name != "wsd" and "decay_fraction" in run.schedule.model_fields_set:
        cause = f"schedule.decay_fraction belongs to wsd, and the schedule is {run.schedule.name}."
        raise document.error((("schedule", "decay_fraction"), cause))
    if run.stop.tokens and not hasattr(run.data, "context"):
        raise document.error((("stop", "tokens"), f"The task {run.task} has no tokens. Use stop.epochs."))
    if run.stop.epochs is not None and run.schedule.warmup_epochs > run.stop.epochs:
        cause = f"schedule.warmup_epochs is more than the run's {run.stop.epochs} epochs."
        raise document.error((("schedule", "warmup_epochs"), cause))
    # Last, since it loads torch: every other fault is reported at once.
    from collabopt.app.runs.training import method_faults, steps_locally

    if faults := method_faults(run):
        raise document.error(*faults)
    if run.optimizer.batch_size and not steps_locally(run):
        cause = "optimizer.batch_size is for local steps, as under diloco. Use method.target_batch_size."
        raise document.error((("optimizer", "batch_size"), cause))
    if run.version > 1 and not run.optimizer.batch_size and steps_locally(run):
        run = _with_optimizer(run, batch_size=LOCAL_BATCH)
    if run.optimizer.name == "muon":
        written, defaults = run.optimizer.model_fields_set, run.method.muon_defaults()
        run = _with_optimizer(run, **{key: value for key, value in defaults.items() if key not in written})
    return _with_optimizer(run, decay_all=False) if _spares_by_default(run) else run


def _with_optimizer(run: RunFile, **changes: object) -> RunFile:
    return run.model_copy(update={"optimizer": run.optimizer.model_copy(update=changes)})


def _spares_by_default(run: RunFile) -> bool:
    """An optimizer that is left at its defaults keeps one group, as a script would build it."""
    written = run.optimizer.model_fields_set
    pretrains = run.optimizer.name == "muon" or getattr(run.model, "from_scratch", False)
    return "decay_all" not in written and (pretrains or (run.version > 1 and "weight_decay" in written))


def _check_size(content: bytes, origin: str) -> None:
    if len(content) > MAX_BYTES:
        raise ConfigError(
            f"{origin} is larger than {MAX_BYTES >> 10} KiB, the limit for a run file. "
            "It holds settings only: name the data in its data section."
        )


def _version_of(document: Document) -> int:
    """First, since another version's keys would all look wrong. A missing one is a fault like the rest."""
    written = document.values.get("version", str(VERSION))
    for version in DEFAULTS:
        if written in (str(version), f"{version}.0"):
            return version
    newer = re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(written)) and float(written) > VERSION
    cause = f"The file has version {shown(written)}, and this release reads versions 1 to {VERSION}."
    remedy = "Upgrade collabopt." if newer else f"A new file has `version: {VERSION}`."
    raise document.error((("version",), f"{cause} {remedy}"))


def _fill_defaults(values: dict[str, Any], version: int, method: type[Config] | None) -> None:
    own = method.later_defaults.get(version, {}) if method and issubclass(method, MethodSection) else {}
    defaults = DEFAULTS[version] | {("method", key): default for key, default in own.items()}
    for (*section, key), default in defaults.items():
        if isinstance(holder := values.get(section[0]) if section else values, dict):
            holder.setdefault(key, default)


def _validate(document: Document, version: int) -> RunFile:
    values, faults = dict(document.values), list[Fault]()
    kinds = _choose_sections(values, faults)
    _fill_defaults(values, version, kinds.get("method"))
    sections: dict[Place, type[BaseModel]] = {(): RunFile, **{(key,): kind for key, kind in kinds.items()}}
    settled = {"model", "data", "method", "optimizer", "schedule", "stop", "eval"}
    for key, kind in kinds.items():
        try:
            values[key] = kind.model_validate(_spelt_out(values.get(key, {}), kind))
        except ValidationError as error:
            faults += [explain(fault, (key,), sections) for fault in _causes(error)]
    try:
        run = RunFile.model_validate(values)
    except ValidationError as error:
        faults += [explain(fault, (), sections) for fault in _causes(error) if fault["loc"][0] not in settled]
    # A key without a value never reaches pydantic, but a misspelt one must not pass unnoticed.
    for place in document.lines:
        written = document.values if len(place) == 1 else document.values.get(str(place[0]))
        holder = sections.get(place[:-1])
        if holder and isinstance(written, dict) and place[-1] not in {*written, *holder.model_fields}:
            faults.append((place, unknown_key(place, sections)))
    if faults:
        raise document.error(*faults[:20])
    return run


def _causes(error: ValidationError) -> list[Any]:
    """Without those that merely follow from another: a list that is too short since its item is wrong."""
    found = error.errors()
    inner = {fault["loc"][:depth] for fault in found for depth in range(len(fault["loc"]))}
    return [fault for fault in found if fault["loc"] not in inner]


def _choose_sections(values: dict[str, Any], faults: list[Fault]) -> dict[str, type[Config]]:
    """Which keys a section has depends on the task, or on the section's own name."""
    kinds: dict[str, type[Config]] = {"schedule": ScheduleSection, "stop": Stop, "eval": Evaluation}
    if isinstance(name := values.get("task"), str):
        try:
            task = find_task(name)
            kinds |= {"model": task.Model, "data": task.Data}
        except ConfigError as error:
            faults.append((("task",), str(error)))
    for key, choices in (("method", METHODS), ("optimizer", OPTIMIZERS)):
        default = next(iter(choices))
        section = _spelt_out(values.get(key, {}), choices[default])
        name = section.get("name", default) if isinstance(section, dict) else default
        if (word := str(name).lower()) in choices:
            kinds[key] = choices[word]
            values[key] = section | {"name": word} if isinstance(section, dict) else section
        else:
            hint = f" Did you mean {near}?" if (near := nearest(word, choices)) else ""
            cause = f"There is no {key} {shown(name)}.{hint} The choices are {', '.join(choices)}."
            faults.append(((key, "name"), cause))
    return kinds


def _spelt_out(section: Any, kind: type[Config]) -> Any:
    """`method: diloco` is short for `method: {name: diloco}`."""
    return {"name": section} if isinstance(section, str) and "name" in kind.model_fields else section


def dotted(place: Place) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:64]}" for key in place).lstrip(".")


def explain(fault: Any, section: Place, sections: Mapping[Place, type[BaseModel]]) -> tuple[Place, str]:
    """`sections` holds the class of the file itself, at (), and of each section that has been chosen."""
    place: Place = (*section, *fault["loc"])
    if fault["type"] == "missing":
        return place, f"{dotted(place)} is missing."
    if fault["type"] == "extra_forbidden":
        return place, unknown_key(place, sections)
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    else:
        cause = _SHAPES.get(fault["type"]) or fault["msg"].replace("Input", "it", 1)
    cause = cause if cause.endswith((".", "?")) else f"{cause}."
    if isinstance(fault["input"], dict) and fault["type"] == "value_error":
        return place, f"In {dotted(place)}, {cause}"
    return place, f"{dotted(place)} cannot be {shown(fault['input'])}: {cause}"


def unknown_key(place: Place, sections: Mapping[Place, type[BaseModel]]) -> str:
    key, parent = str(place[-1]), tuple(part for part in place[:-1] if isinstance(part, str))
    known = [found for section, kind in sections.items() for found in _keys(kind, section)]
    siblings = list(dict.fromkeys(str(found[-1]) for found in known if found[:-1] == parent))
    opening = f"There is no key {dotted(place)}."
    meant = _SYNONYMS.get(key, key)
    if near := (meant if meant in siblings else nearest(key, siblings)):
        return f"{opening} Did you mean {near}?"
    if homes := sorted((found for found in known if found[-1] in (key, meant)), key=len):
        where = f"under {dotted(homes[0][:-1])}" if homes[0][:-1] else "at the top, not indented"
        return f"{opening} Did you mean {homes[0][-1]}, {where}?"
    return f"{opening} The keys here are {', '.join(siblings) or 'none'}."


def _keys(kind: type[BaseModel], place: Place) -> Iterator[Place]:
    for name, field in kind.model_fields.items():
        yield (*place, name)
        # The file's own sections are listed by the caller, who knows which class each one has.
        for inner in _models_in(field.annotation) if place else ():
            yield from _keys(inner, (*place, name))


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
