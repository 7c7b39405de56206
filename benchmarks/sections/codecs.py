"""How fast each codec encodes and decodes on one core."""

import time
from statistics import median

import torch

from benchmarks.figures import at_least, table
from collabopt.codecs import codec_named

LIMIT = 120
CODECS = ["fp16", "bf16", "int8", "int4", "topk"]
GOALS = {"int8": 3.0, "int4": 1.5}
CHUNK_VALUES = 1 << 17


def _gigabytes_per_second(work, values):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return values.nbytes / median(once() for _ in range(7)) / 1e9


def _measure_codec(codec, values):
    chunks, outputs = values.split(CHUNK_VALUES), torch.zeros_like(values).split(CHUNK_VALUES)
    payloads = [codec.encode(chunk) for chunk in chunks]

    def encode():
        for chunk in chunks:
            codec.encode(chunk)

    def decode():
        for payload, output in zip(payloads, outputs, strict=True):
            codec.decode(payload, output)

    return {
        "bits": 8 * sum(payload.nbytes for payload in payloads) / values.numel(),
        "encode": _gigabytes_per_second(encode, values),
        "decode": _gigabytes_per_second(decode, values),
    }


def measure(quick):
    values = torch.randn(CHUNK_VALUES * (16 if quick else 256), generator=torch.Generator().manual_seed(0))
    return {name: _measure_codec(codec_named(name), values) for name in CODECS}


def render(result):
    rows = [
        [f"`{name}`", f"{row['bits']:.2f}", f"{row['encode']:.1f} GB/s", f"{row['decode']:.1f} GB/s"]
        for name, row in result.items()
    ]
    return table(["Codec", "Bits a value", "Encode", "Decode"], rows)


def targets(result):
    return [
        at_least(f"`{name}` encodes", result[name]["encode"], goal, "{:.1f} GB/s")
        for name, goal in GOALS.items()
    ]
