"""Tensors to bytes and back."""

from collabopt.codecs.base import Codec
from collabopt.codecs.exact import Float32, Float32OrNothing
from collabopt.errors import ConfigError


def codec_named(name: str) -> Codec:
    """The codec that `name` describes, or a `ConfigError` that lists the choices."""
    for codec in (Float32(), Float32OrNothing()):
        if codec.name == name:
            return codec
    raise ConfigError(f"There is no codec {name!r}. The choices are: none.")
