"""Tensors to bytes and back."""

from collabopt.codecs.base import BLOCK_ALIGNMENT, Codec, PayloadError
from collabopt.codecs.exact import Float32, Float32Trimmed
from collabopt.codecs.halves import BFloat16, Float16
from collabopt.codecs.integers import Int4, Int8
from collabopt.codecs.names import codec_named, resolve_codec
from collabopt.codecs.powersgd import PowerSGD
from collabopt.codecs.topk import TopK

__all__ = [
    "BLOCK_ALIGNMENT",
    "BFloat16",
    "Codec",
    "Float16",
    "Float32",
    "Float32Trimmed",
    "Int4",
    "Int8",
    "PayloadError",
    "PowerSGD",
    "TopK",
    "codec_named",
    "resolve_codec",
]
