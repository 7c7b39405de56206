"""The doctor's checks of this machine. They must work where torch or hivemind is missing or broken."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import import_module, metadata

from packaging.requirements import Requirement

from collabopt.cli.doctor import Finding
from collabopt.errors import NetworkError
from collabopt.net.platforms import OPEN_FILES, require_supported_system

DAEMON_BUILDS = {(system, cpu) for system in ("Linux", "Darwin") for cpu in ("x86_64", "aarch64", "arm64")}
ENOUGH_FILES, FEWEST_FILES = 4096, 64
_HEADLINERS = ("collabopt", "torch", "hivemind", "numpy")
_LOADED = {"torch": "torch", "uvloop": "uvloop", "hivemind": "collabopt.net.hivemind_adapter"}


def check_platform() -> Finding:
    try:
        require_supported_system()
    except NetworkError as error:
        return Finding.of_error("platform", error)
    system, release, cpu = platform.system(), platform.release(), platform.machine()
    detail = f"{system} {release} on {cpu}"
    if (system, cpu) not in DAEMON_BUILDS:
        remedy = "Use Linux or macOS, on x86-64 or arm64, or build hivemind and its daemon from source."
        return Finding("platform", "warning", f"{detail}, for which hivemind ships no daemon", remedy)
    if release.endswith("-Microsoft"):  # WSL2's kernel ends in "microsoft-standard-WSL2"
        remedy = "In Windows, run `wsl --set-version DISTRIBUTION 2`."
        return Finding("platform", "warning", f"{detail}, which is WSL1 and has no GPU access", remedy)
    return Finding("platform", "ok", detail)


def check_versions() -> Iterator[Finding]:
    """Every dependency against its declared range, and whether the compiled ones load."""
    required = [Requirement(line) for line in _declared()]
    required = [r for r in required if r.marker is None or r.marker.evaluate({"extra": ""})]
    versions = {name: _installed(name) for name in (*_HEADLINERS, *(r.name for r in required))}
    shown = [
        f"Python {platform.python_version()}",
        *(f"{n} {versions[n]}" for n in _HEADLINERS if versions[n]),
    ]
    yield Finding(
        "versions", "ok", ", ".join(shown), values={"python": platform.python_version(), **versions}
    )
    missing = False
    for requirement in required:
        name, wanted = requirement.name, requirement.specifier
        remedy = f"Run `pip install '{name}{wanted}'`."
        if (found := versions[name]) is None:
            missing = True
            yield Finding("versions", "error", f"{name} is not installed", remedy)
        elif not wanted.contains(found, prereleases=True):
            yield Finding("versions", "warning", f"{name} is {found}, and collabopt needs {wanted}", remedy)
    for name, module in {} if missing else _LOADED.items():
        try:
            import_module(module)
        except Exception as error:
            remedy = f"Run `pip check`, or install {name} again in a new virtual environment."
            yield Finding("versions", "error", f"{name} cannot be imported: {error!r}", remedy)
            return


def _declared() -> list[str]:
    try:
        return metadata.requires("collabopt") or []
    except metadata.PackageNotFoundError:  # it runs from a checkout
        return []


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_devices() -> Finding:
    import torch

    from collabopt.app.volunteer.devices import OTHER_TORCH, missing_kernels

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    devices = [f"{cores} CPU core{'s' * (cores > 1)}"]
    unusable = []
    try:
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            if reason := missing_kernels(index):
                unusable.append(reason)
                continue
            card = torch.cuda.get_device_properties(index)
            devices.append(f"cuda:{index} {card.name} ({card.total_memory / 2**30:.0f} GiB)")
    except RuntimeError as error:
        remedy = "Check that `nvidia-smi` works, and that this build of torch suits the driver."
        return Finding("devices", "warning", f"CUDA does not start: {str(error).splitlines()[0]}", remedy)
    devices += ["mps"] * torch.backends.mps.is_available()
    devices += [f"xpu:{index}" for index in range(torch.xpu.device_count())]
    values: dict[str, object] = {"cpu_cores": cores, "accelerators": devices[1:]}
    if unusable:
        return Finding("devices", "warning", "; ".join([", ".join(devices), *unusable]), OTHER_TORCH, values)
    if len(devices) > 1:
        return Finding("devices", "ok", ", ".join(devices), values=values)
    if shutil.which("nvidia-smi") is None:
        return Finding("devices", "ok", f"{devices[0]}, no GPU", values=values)
    if torch.version.cuda is None:
        cause, remedy = "this build of torch has no CUDA", "Install a CUDA build of torch."
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause, remedy = f"CUDA_VISIBLE_DEVICES={visible!r} shows no GPU", "Unset CUDA_VISIBLE_DEVICES."
    else:
        cause = "torch finds no GPU"
        remedy = f"Check that `nvidia-smi` works, and that the driver supports CUDA {torch.version.cuda}."
    detail = f"{devices[0]}; NVIDIA's driver is installed, but {cause}"
    return Finding("devices", "warning", detail, remedy, values)


def check_open_files() -> Finding:
    """Each stream to another member takes a descriptor."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (None if limit == resource.RLIM_INFINITY else limit for limit in limits)
    values: dict[str, object] = {"soft": soft, "hard": hard}
    if soft is None or soft >= ENOUGH_FILES:
        return Finding("open files", "ok", f"the limit is {soft or 'infinite'}", values=values)
    remedy = f"Run `ulimit -n {min(hard or OPEN_FILES, OPEN_FILES)}` in the shell that starts the peer."
    if hard is not None and hard < ENOUGH_FILES:
        remedy = (
            f"Raise the hard limit of {hard} to {OPEN_FILES}: `nofile` in /etc/security/limits.conf, "
            f"LimitNOFILE in a systemd unit, or `docker run --ulimit nofile={OPEN_FILES}`."
        )
    detail = f"the limit is {soft}, and hosting a thousand volunteers needs {ENOUGH_FILES}"
    return Finding("open files", "error" if soft < FEWEST_FILES else "warning", detail, remedy, values)
