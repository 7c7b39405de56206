"""Tensors to bytes and back."""

from collabopt.codecs.base import BLOCK_ALIGNMENT, Codec, PayloadError
from collabopt.codecs.exact import Float32, Float32OrNothing
from collabopt.codecs.names import codec_named, resolve_codec
from collabopt.codecs.powersgd import PowerSGD

__all__ = [
    "BLOCK_ALIGNMENT",
    "Codec",
    "Float32",
    "Float32OrNothing",
    "PayloadError",
    "PowerSGD",
    "codec_named",
    "resolve_codec",
]
