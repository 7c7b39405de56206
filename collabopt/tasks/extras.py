"""Packages that only some runs need."""

from importlib.util import find_spec

from collabopt.errors import ConfigError


def require(*modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ConfigError(
            f"This run needs {', '.join(missing)}. Install collabopt with its tasks extra: "
            'pip install ".[tasks]", in its source folder.'
        )
