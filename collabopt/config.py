"""The base of every part's settings: frozen, checked once, and wrong values reported as `ConfigError`."""

from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from collabopt.errors import ConfigError


class Config(BaseModel):
    """Settings that cannot change once checked."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """Build the settings, or raise one `ConfigError` that names every wrong option."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise ConfigError("\n".join(cls._explain(fault) for fault in error.errors())) from None

    @classmethod
    def _explain(cls, fault: Any) -> str:
        if fault["type"] == "value_error":
            return str(fault["ctx"]["error"])
        name = str(fault["loc"][0])
        if fault["type"] == "missing":
            return f"The option {name} is required."
        if fault["type"] == "extra_forbidden":
            if near := get_close_matches(name, cls.model_fields, n=1):
                return f"There is no option {name}. Did you mean {near[0]}?"
            return f"There is no option {name}. The options are {', '.join(cls.model_fields)}."
        return f"{name}={fault['input']!r} cannot work: {fault['msg'].replace('Input', 'it', 1)}."
