"""`collabopt doctor`, and what a user is told where the daemon cannot run."""

import asyncio
import json
import resource
import subprocess
import sys
import time
from importlib.metadata import version
from types import SimpleNamespace

import psutil
import pytest
import torch
from typer.testing import CliRunner

from collabopt import ConfigError, Peer
from collabopt.cli import app, doctor_machine, doctor_network
from collabopt.net import hivemind_adapter
from collabopt.peer import handle_of
from tests.net.contract.networks import closed_port, daemon_of, frozen, stock_node, unknown_peer_id

MACHINE = ["platform", "versions", "open files", "devices", "daemon"]


def doctor(*words):
    """The last finding of each check."""
    before = psutil.Process().children()
    result = CliRunner().invoke(app, ["doctor", "--json", *words], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert all(finding["remedy"] for finding in report["findings"] if finding["status"] != "ok")
    assert result.exit_code == (not report["ok"]) == any(f["status"] == "error" for f in report["findings"])
    assert set(psutil.Process().children()) <= set(before)
    return {finding["check"]: SimpleNamespace(**finding) for finding in report["findings"]}


@pytest.fixture(scope="module")
def peer():
    with Peer() as running:
        yield running


def test_it_describes_a_healthy_machine_and_network_and_leaves_no_trace(peer):
    found = doctor(f'"{peer.addresses[0]}"\n')
    assert list(found) == [*MACHINE, "initial peer", "clock", "reachability"]
    assert {found[check].status for check in ("platform", "daemon", "initial peer", "reachability")} == {"ok"}
    assert found["versions"].values["torch"] == version("torch")
    assert (
        abs(found["clock"].values["offset_seconds"])
        <= found["initial peer"].values["round_trip_seconds"] + 0.1
    )
    assert found["reachability"].values["addresses"][0].startswith("/ip4/127.0.0.1/")
    assert not handle_of(peer).connect().host.node.neighbours()


def test_the_text_gives_each_remedy_under_its_finding():
    result = CliRunner().invoke(app, ["doctor", "localhost:1"])
    lines = result.stdout.splitlines()
    at = next(number for number, line in enumerate(lines) if line.startswith("error    address"))
    assert lines[at + 1].strip().startswith("-> The full form is /dns4/localhost/tcp/1/p2p/PEER_ID")
    assert (
        lines[-2].startswith("ok       daemon") and lines[-1].startswith("1 error") and result.exit_code == 1
    )
    assert isinstance(CliRunner().invoke(app, ["doctor", "--timeout", "0"]).exception, ConfigError)


def test_each_peer_that_fails_has_its_cause_and_only_all_together_are_an_error(peer):
    with closed_port() as nobody:
        dead = f"{nobody}/p2p/{unknown_peer_id()}"
        alone, beside = doctor(dead), doctor("--initial_peers", peer.addresses[0], dead)
    assert (alone["initial peer"].status, beside["initial peer"].status) == ("error", "warning")
    assert alone["initial peer"].detail == f"{nobody}: connection refused" and "clock" not in alone
    assert "Nothing listens" in alone["initial peer"].remedy
    assert (
        "new id" in doctor(peer.addresses[0].replace(peer.peer_id, unknown_peer_id()))["initial peer"].remedy
    )
    with frozen(daemon_of(handle_of(peer).connect().host)):
        assert "no reply within 0.2 s" in doctor(peer.addresses[0], "--timeout", "0.2")["initial peer"].detail


def test_a_closed_port_and_a_wrong_clock_are_warnings(peer, monkeypatch):
    slow = SimpleNamespace(time=lambda: time.time() - 3600, perf_counter=time.perf_counter)
    monkeypatch.setattr(doctor_network, "time", slow)
    with closed_port() as closed:
        found = doctor(peer.addresses[0], "--announce-maddrs", closed)
    assert found["reachability"].status == "warning" and "outbound-only" in found["reachability"].detail
    assert found["clock"].status == "warning" and "behind" in found["clock"].detail
    assert found["clock"].values["offset_seconds"] == pytest.approx(-3600, abs=30)


async def test_a_stock_hivemind_peer_gives_its_clock_and_cannot_dial_back(monkeypatch):
    async with stock_node() as stock:
        (address,) = await stock.get_visible_maddrs()
        examine = doctor_network.check_network({"initial_peers": [str(address)]}, 60)
        found = {finding.check: finding for finding in await asyncio.to_thread(list, examine)}
    assert found["clock"].status == "ok" and found["reachability"].detail.startswith("unknown")


@pytest.mark.parametrize(
    ("content", "mode", "cause", "remedy"),
    [
        (None, None, "no such file", "--force-reinstall"),
        (b"\0 for another machine", 0o700, "exec format error", "WSL2"),
        (b"#!/bin/sh\n", 0o600, "permission denied", "chmod +x"),
        (b"#!/bin/sh\necho no GLIBC_9; echo at all", 0o700, "no GLIBC_9 at all", "--force-reinstall"),
    ],
)
def test_a_daemon_that_cannot_run(tmp_path, monkeypatch, content, mode, cause, remedy):
    monkeypatch.setattr(hivemind_adapter, "DAEMON_PATH", daemon := tmp_path / "p2pd")
    if content is not None:
        daemon.write_bytes(content)
        daemon.chmod(mode)
    found = doctor()["daemon"]
    assert found.status == "error" and cause in found.detail and remedy in found.remedy


def test_missing_old_and_broken_dependencies(monkeypatch):
    monkeypatch.setattr(doctor_machine, "_declared", lambda: ["torch>=99", "unasked; extra == 'dev'"])
    found = doctor()
    assert (found["versions"].status, found["versions"].remedy) == (
        "warning",
        "Run `pip install 'torch>=99'`.",
    )
    assert found["daemon"].status == "ok"
    monkeypatch.setitem(sys.modules, "uvloop", None)
    found = doctor()
    assert "uvloop cannot be imported" in found["versions"].detail and "daemon" not in found
    monkeypatch.setattr(doctor_machine, "_declared", lambda: ["no-such-package"])
    assert doctor()["versions"].detail == "no-such-package is not installed"


@pytest.mark.parametrize(
    ("limits", "status", "remedy"),
    [
        ((256, resource.RLIM_INFINITY), "warning", "ulimit -n 10240"),
        ((32, 512), "error", "hard limit of 512"),
        ((resource.RLIM_INFINITY,) * 2, "ok", ""),
    ],
)
def test_the_limit_on_open_files(monkeypatch, limits, status, remedy):
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    found = doctor_machine.check_open_files()
    assert found.status == status and remedy in (found.remedy or "")


def test_a_command_takes_the_open_files_that_a_large_run_needs():
    line = 'ulimit -Sn 256 && ulimit -Hn 3000 && exec "$0" -m collabopt doctor --json'
    output = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, check=False).stdout
    [found] = (each for each in json.loads(output)["findings"] if each["check"] == "open files")
    assert found["detail"].startswith("the limit is 3000,") and "hard limit" in found["remedy"]


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(doctor_machine.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert doctor_machine.check_devices().remedy == "Install a CUDA build of torch."
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor_machine.check_devices().remedy == "Unset CUDA_VISIBLE_DEVICES."


AS_ON_WINDOWS = """
import asyncio, os, sys, pydantic, torch, typer
model = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD(model.parameters())
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop", "hivemind"]))
del os.fork, os.register_at_fork, os.getuid
typer.echo = print

import collabopt
from collabopt.cli import main

for name in "CollaborativeOptimizer", "DDPOptimizer", "HivemindOptimizer", "DiLoCo":
    size = {"sync_every" if name == "DiLoCo" else "target_batch_size": 1}
    try:
        getattr(collabopt, name)(model, sgd, peer=collabopt.Peer(), run_id="run", **size)
    except collabopt.NetworkError as error:
        print(error)
for command in "bootstrap", "demo", "doctor":
    sys.argv[1:] = [command]
    try:
        main()
    except SystemExit as end:
        assert end.code
        print(end.code)
"""


def test_on_native_windows_every_way_in_gives_one_message_with_the_remedy():
    """Its platform name, and none of the modules and calls that it lacks."""
    result = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    assert result.stdout.count("does not run on native Windows") == result.stdout.count("wsl --install") == 7
