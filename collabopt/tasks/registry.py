"""Tasks by name. A name is only ever a key among what is installed, and never itself imported."""

import reprlib
from importlib.metadata import EntryPoint, entry_points

from collabopt.errors import ConfigError
from collabopt.tasks.base import Task
from collabopt.tasks.fields import nearest

GROUP = "collabopt.tasks"

_BUILT_IN = (
    EntryPoint("byte-lm", "collabopt.tasks.byte_lm:ByteLanguageModel", GROUP),
    EntryPoint("causal-lm", "collabopt.tasks.causal_lm:CausalLanguageModel", GROUP),
    EntryPoint("image-classification", "collabopt.tasks.images:ImageClassification", GROUP),
)


def find_task(name: str) -> type[Task]:
    # The built-in tasks come last, so that no package can change what their names mean.
    installed = {_plain(entry.name): entry for entry in (*entry_points(group=GROUP), *_BUILT_IN)}
    if (entry := installed.get(_plain(name))) is None:
        hint = f" Did you mean {near}?" if (near := nearest(name, installed)) else ""
        raise ConfigError(
            f"No task {reprlib.repr(name)} is installed.{hint} The tasks here are "
            f"{', '.join(sorted(installed))}; any other comes from a package that you choose to install."
        )
    try:
        task = entry.load()
    except Exception as error:
        raise ConfigError(f"The task {entry.name} ({entry.value}) failed to load: {error!r}.") from error
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise ConfigError(f"The task {entry.name} ({entry.value}) is not a subclass of collabopt's Task.")
    return task


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")
