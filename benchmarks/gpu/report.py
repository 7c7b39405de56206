"""The parts of the check. Each has a process of its own, so a crash or a hang costs only that part."""

import logging
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from benchmarks.gpu import card, codecs, pairs, public_run, throughput

CHECKOUT = Path(__file__).parents[2]
SECONDS = 870
"""For all parts together."""
GIGABYTES_NEEDED = {"124M": (12, 12), "1B": (70, 64)}
"""On the GPU and on the host, for two peers."""


def machine(device):
    cores, memory = psutil.cpu_count(), psutil.virtual_memory().total
    lines = [f"{platform.system()} on {platform.machine()}, {cores} cores, {memory / 2**30:.0f} GiB"]
    for index in range(torch.cuda.device_count() if device == "cuda" else 0):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    wanted = ("collabopt", "torch", "triton", "hivemind")
    versions = {f"{found.name} {found.version}" for found in metadata.distributions() if found.name in wanted}
    lines.append(", ".join([f"Python {platform.python_version()}", *sorted(versions)]))
    return "\n".join(f"- {line}" for line in lines)


def gpu_tests():
    workers = min(max(psutil.cpu_count() // 2, 1), 8)
    files = [str(path) for path in sorted(CHECKOUT.glob("tests/**/test_*.py")) if "gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", f"-n{workers}", *files]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout[-8000:] + done.stderr[-2000:]
    lines = done.stdout.splitlines()
    return "\n".join(f"- {line}" for line in lines if line.startswith("SKIPPED") or line == lines[-1])


def rounds(device, size, kinds):
    if size in GIGABYTES_NEEDED:
        gpu, host = GIGABYTES_NEEDED[size]
        if torch.cuda.mem_get_info()[0] < gpu * 1e9 or psutil.virtual_memory().available < host * 1e9:
            return f"Not measured: two such peers need {gpu} GB free on the GPU, and {host} GB on the host."
    return pairs.rounds(device, [(size, *kind) for kind in kinds])


def parts(device):
    """By name: a title, a function that gives the text, and its arguments. The CPU gets small sizes."""
    real = device == "cuda"
    small, medium, large = ("13M", "124M", "1B") if real else ("tiny",) * 3
    every = [("CollaborativeOptimizer", codec) for codec in ("none", "int8", "topk", "powersgd")]
    return {
        "tests": ("The `gpu` tests", gpu_tests),
        "public": ("A public run in bf16", public_run.play, device, 128 if real else 32),
        "bf16": ("Two peers in bf16, from Python", pairs.learning, device, small),
        "codecs": ("Codecs, in GB of fp32 a second", codecs.measure, device, 128 if real else 4),
        "tokens": ("Throughput", throughput.measure, device, medium, 64 if real else 4),
        "rounds": ("A round between two peers", rounds, device, medium, [*every, ("DiLoCo", "int4")]),
        "large": ("A round of a large model", rounds, device, large, every[1:2]),
        "card": ("Large models on 24 GB", card.measure, device),
    }


def _answer(pipe, work, *arguments):
    os.setsid()
    os.dup2(2, 1)
    logging.getLogger("collabopt").setLevel(logging.ERROR)
    try:
        pipe.send((True, work(*arguments)))
    except Exception:
        pipe.send((False, f"FAILED\n```text\n{traceback.format_exc()}```"))


def _run(part, deadline):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, *part))
    process.start()
    theirs.close()
    try:
        if ours.poll(max(deadline - time.monotonic(), 0)):
            return ours.recv()
        return False, "FAILED: the time ran out. Name this part to run it alone."
    except EOFError:
        process.join()
        return False, f"FAILED: its process ended with status {process.exitcode}."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def report(device, names):
    """Print it in Markdown, part by part. True if every part passed."""
    deadline, passed = time.monotonic() + SECONDS, True
    print(f"# collabopt's GPU check{', rehearsed on the CPU' * (device != 'cuda')}\n\n{machine(device)}")
    for name, (title, *part) in parts(device).items():
        if name in names:
            print(f"\n## {title}\n", flush=True)
            began = time.monotonic()
            good, text = _run(part, deadline)
            print(f"{text}\n\n(`{name}`: {time.monotonic() - began:.0f} s)", flush=True)
            passed &= good
    print("\nEvery part passed." if passed else "\nSome parts FAILED.")
    return passed
