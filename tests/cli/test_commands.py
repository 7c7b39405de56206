"""`collabopt create`, `join`, `invite` and `export`, as processes on loopback."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import closing, suppress

import pytest
import torch
from safetensors.torch import load_file

import collabopt
from collabopt.optim.state import checkpoint_file
from collabopt.tasks.transformer import ByteTransformer
from tests.app.public_run import COUNTED, JOINED
from tests.net.contract.networks import free_address
from tests.support.commands import CHECKOUT, Terminals
from tests.support.swarms import in_background

RUN = """
version: 1
name: poems
task: byte-lm
model: {width: 16, layers: 1, heads: 2}
data: {context: 16}
optimizer: {name: adamw, lr: 8e-3}
"""
ENDLESS = RUN + "method: {name: collaborative, target_batch_size: 32}\n"


@pytest.fixture
def terminals(tmp_path):
    with closing(Terminals(tmp_path)) as terminals:
        yield terminals


@pytest.fixture
def create(terminals):
    """Every start of the owner has the same port."""
    address = free_address()

    def create(text, *flags):
        (terminals.folder / "run.yaml").write_text(text)
        return terminals.run("owner", "create", "run.yaml", "--host-maddrs", address, *flags)

    return create


def saved_epochs(command):
    return list(map(int, re.findall(r"Saved epoch (\d+)", command.stderr)))


def test_a_run_goes_to_its_end_and_every_source_exports_the_same_weights(terminals, create, tmp_path):
    line = (owner := create(ENDLESS + "stop: {epochs: 6}")).prints()
    assert re.fullmatch(r"collabopt join \w+  # for this machine only, .* --host-maddrs \S+", line)
    _, *words = line.split()
    invite = words[1]

    wrapped = "'" + "\n".join(textwrap.wrap(invite, 40)) + "'"
    plan = terminals.run("ann", "join", wrapped, "--dry-run").ends().prints()
    assert re.search(
        r"Run 'poems'.*\nTrains: .*\nMethod: .*\nData: .*\nGradients: .*\nDownloads: nothing\nUses: ", plan
    )

    # With its comment, as zsh passes it on.
    volunteer = terminals.run("ann", "join", "--json", "--threads", 1, "--upload-mbit", 50, *words[1:])
    result = volunteer.ends().prints()
    assert (result["finished"], result["epoch"], result["samples"]) == (True, 6, 6 * 32)
    assert result["bytes_sent"] > 0
    owner.says("has finished at epoch 6")
    late = terminals.run("bob", "join", invite)

    (checkpoint,) = tmp_path.glob("owner/runs/*/owner/checkpoints/*.safetensors")
    sources = {"live": invite, "name": "poems", "folder": checkpoint.parent, "file": checkpoint}
    exports = [
        terminals.run("owner", "export", source, "-o", f"{kind}.safetensors")
        for kind, source in sources.items()
    ]
    assert late.ends().prints() == "Run 'poems' has finished at epoch 6. This machine gave 0 samples."
    weights = checkpoint_file.read(checkpoint)["run"]["weights"]
    for kind, export in zip(sources, exports, strict=True):
        assert export.ends().prints().startswith("Wrote epoch 6 of run 'poems'")
        torch.testing.assert_close(load_file(tmp_path / f"{kind}.safetensors"), weights, rtol=0, atol=0)
    assert (
        "exists already" in terminals.run("owner", "export", "poems", "-o", "live.safetensors").ends(1).stderr
    )
    assert "being served" in create(ENDLESS).ends(1).stderr
    assert owner.stop(signal.SIGTERM).prints() == line

    (tmp_path / "owner").rename(tmp_path / "moved")
    assert str(tmp_path / "moved") in terminals.run("moved", "export", "poems", "-o", "model").ends().prints()


def test_the_manuals_python_joins_a_run_of_default_settings(create, monkeypatch):
    monkeypatch.delenv("COLLABOPT_TOKEN", raising=False)
    (code,) = re.findall(
        r"```python\n(.*?)```", (CHECKOUT / "docs/public-runs/joining.md").read_text(), re.DOTALL
    )
    invite = create(RUN.replace("version: 1", "version: 2"), "--json").prints()["invite"]
    model = ByteTransformer(16, 1, 2)
    exec(code, names := {"collabopt": collabopt, "os": os, "torch": torch, "invite": invite, "model": model})
    with names["peer"], names["opt"] as opt:
        assert (opt.run_id, opt.is_alive()) == ("poems", True)


def test_a_run_outlives_its_owner_being_killed_and_then_everyone_leaving(terminals, create, tmp_path):
    flags = "--checkpoint-every", "0.2s", "--keep", 2, "--json"
    invite = (owner := create(ENDLESS, *flags)).prints()["invite"]
    volunteer = terminals.run("ann", "join", invite, "--json")
    owner.until(lambda: len(saved_epochs(owner)) > 2)
    last = saved_epochs(owner.stop(signal.SIGKILL))[-1]
    volunteer.says("waiting for .*trusted")

    owner = create(ENDLESS, *flags)
    assert owner.prints()["invite"] == invite
    assert (resumed := owner.prints()["epoch"]) >= last
    owner.until(lambda: len(saved_epochs(owner)) > 2)
    assert min(saved_epochs(owner)) > resumed, "the volunteer came back by itself"
    assert volunteer.stop().prints()["finished"] is False
    owner.stop()

    older, newest = sorted(tmp_path.glob("owner/runs/*/owner/checkpoints/*.safetensors"))
    reached = checkpoint_file.read(newest)["epoch"]
    newest.write_bytes(newest.read_bytes()[:-100])
    again = terminals.run("ann", "join", invite, "--startup-timeout", 1)
    again.says("Trying again")
    owner = create(ENDLESS, *flags)
    assert owner.prints()["epoch"] >= reached > checkpoint_file.read(older)["epoch"], "the log leads on"
    assert f"{newest} is damaged" in owner.stderr
    assert int(again.says(JOINED)["epoch"]) == owner.prints()["epoch"]
    assert again.says(JOINED)["peer"] == volunteer.prints()["peer_id"]

    # The owner changes the file, and the volunteer fetches the new one.
    owner.stop()
    create(ENDLESS + "stop: {epochs: 1}")
    assert "has finished" in again.ends().prints()


def test_a_volunteer_that_returns_fetches_only_the_rounds_since_and_keeps_within_its_cap(
    terminals, create, tmp_path
):
    invite = (owner := create(ENDLESS, "--json", "--upload-mbit", 50)).prints()["invite"]
    # 11,760 fp32 values each way, and three times that in a state under AdamW.
    assert "1,000 volunteers: 94.2 MB and 8.9 s a round, and 35 s until all have joined" in owner.stderr
    (ann := terminals.run("ann", "join", invite, "--json")).says(COUNTED)
    left_at = ann.stop().prints()["epoch"]
    [kept] = tmp_path.glob("ann/runs/*/*/last-state.safetensors")
    (other := kept.parents[2] / "other" / "peer-1").mkdir(parents=True)
    (other / kept.name).write_bytes(bytes(400_000))
    (bob := terminals.run("bob", "join", invite, "--json", "--max-cache", 0)).says(COUNTED)
    reached = bob.stop().prints()["epoch"]
    assert "Loaded the state" in bob.stderr and not any(tmp_path.glob("bob/**/*.safetensors"))

    ann = terminals.run("ann", "join", invite, "--json", "--max-cache", 0.0005)
    assert int(ann.says(JOINED)["epoch"]) >= reached > left_at
    assert f"kept the run's state of epoch {left_at}" in ann.stderr and "Loaded the state" not in ann.stderr
    ann.stop()
    assert list(tmp_path.glob("ann/**/*.safetensors")) == [kept]

    checkpoint_file.write(checkpoint_file.read(kept) | {"format": 99}, kept)
    terminals.run("ann", "join", invite).says("(?s)had kept is of no use.*Loaded the state")


STOPPED_IN_AN_UPDATE = """
import signal
from collabopt.cli import main
from collabopt.optim.engine.core import Engine

def stop_and_apply(*args, apply=Engine._apply, **options):
    signal.raise_signal(signal.SIGINT)
    apply(*args, **options)

Engine._apply = stop_and_apply
main()
"""


def test_a_volunteer_that_is_stopped_in_an_update_keeps_and_reports_that_round(create, tmp_path):
    invite = create(ENDLESS, "--json").prints()["invite"]
    command = [sys.executable, "-c", STOPPED_IN_AN_UPDATE, "join", invite, "--json"]
    folders = dict.fromkeys(["COLLABOPT_STATE_DIR", "XDG_STATE_HOME"], str(tmp_path / "ann"))
    environment = os.environ | folders | {"PYTHONPATH": str(CHECKOUT)}
    summary = json.loads(subprocess.check_output(command, env=environment, timeout=120))
    [kept] = tmp_path.glob("ann/runs/*/*/last-state.safetensors")
    assert summary["epoch"] == checkpoint_file.read(kept)["epoch"] == 1 and summary["samples"] >= 32


def test_tokens_admit_until_revoked_and_a_trusted_peer_carries_the_run(terminals, create, tmp_path):
    invite = (owner := create(ENDLESS, "--admission", "token", "--json")).prints()["invite"]
    stranger = terminals.run("eve", "join", invite)
    ann, bob, spare, trusted = (
        terminals.run("owner", "invite", "--json", "--note", name, *flags).ends().prints()
        for name, flags in [
            ("Ann", ()),
            ("Bob", ()),
            ("Sam", ()),
            ("Tom", ("--role", "trusted", "--expires", "2h")),
        ]
    )
    assert "admits only holders of a token" in stranger.ends(1).stderr
    (tmp_path / "token").write_text(trusted["token"] + "\r\n", encoding="utf-16")
    deputy = terminals.run("tom", "join", invite, "--token-file", "token", "--no-train")
    volunteer = terminals.run("ann", "join", invite, COLLABOPT_TOKEN=ann["token"])
    volunteer.says(COUNTED)

    revoked = terminals.run("owner", "invite", "poems", "--revoke", ann["id"], "--json").ends().prints()
    assert revoked["trusted_peers_told"] >= 1
    assert "has been revoked" in volunteer.ends(1).stderr
    # The stored list is lost, and the next one must not let Ann back in.
    (stored,) = tmp_path.glob("owner/runs/*/owner/revocations")
    stored.unlink()
    terminals.run("owner", "invite", "--revoke", spare["id"]).ends()
    listed = terminals.run("owner", "invite", "run.yaml", "--list", "--json").ends().prints()["tokens"]
    assert {row["note"]: row["status"] for row in listed} == {
        "Ann": "revoked",
        "Bob": "valid",
        "Sam": "revoked",
        "Tom": "valid",
    }

    second_way_in = deputy.says(r"owner is away:\s+collabopt join (\w+)")[1]
    left_at = saved_epochs(owner.stop())[-1]
    newcomer = terminals.run("bob", "join", second_way_in, "--token", bob["token"], "--json")
    newcomer.says(COUNTED)
    assert int(newcomer.says(JOINED)["epoch"]) >= left_at
    reached = newcomer.stop().prints()["epoch"]
    # The first invite leads only to the owner, but this volunteer now remembers another member.
    returned = terminals.run("bob", "join", invite, "--token", bob["token"])
    returned.says(JOINED)
    returned.stop()
    owner = create(ENDLESS, "--json", "--checkpoint-every", "0.2s")
    assert owner.prints()["admission"] == "token", "the flag is remembered"
    owner.until(lambda: any(epoch >= reached for epoch in saved_epochs(owner)))
    assert saved_epochs(deputy.stop())[-1] >= reached > left_at

    written = [command.stderr for command in terminals.started]
    written += [file.read_text(errors="ignore") for file in tmp_path.glob("*/runs/*/*/*") if file.is_file()]
    assert not any("collabopt_token" in text for text in written)
    assert not any(key.stat().st_mode & 0o077 for key in tmp_path.rglob("*.key"))


def test_a_node_trains_by_diloco_and_the_owner_keeps_the_schedule_without_training(
    terminals, create, tmp_path
):
    method = "method: {name: diloco, sync_every: 4}\nschedule: {name: linear}\nstop: {epochs: 3}\n"
    owner = create(RUN + method, "--json", "--checkpoint-dir", "saved")
    terminals.run("ann", "join", owner.prints()["invite"], "--nproc", 2, "--device", "cpu").ends()
    owner.says("has finished")
    state = checkpoint_file.read(tmp_path / "saved" / "epoch-00000003.safetensors")
    assert state["run"]["scheduler"]["last_epoch"] == 3 * 4


def test_a_terminal_gets_a_live_panel_and_its_cursor_back(terminals, create):
    owner = create(ENDLESS, "--json", "--train")
    screen, line = pty.openpty()
    shown = bytearray()

    def watch():
        with suppress(OSError):
            while data := os.read(screen, 1 << 16):
                shown.extend(data)

    watching = in_background(watch)
    volunteer = terminals.run("ann", "join", owner.prints()["invite"], stderr=os.ttyname(line), TERM="xterm")
    panel = rb"run +poems\s+epoch +\d+\s+loss +\d\.\d+\s+peers +2\s+own share +[1-9].*\s+traffic +\d"
    volunteer.until(lambda: re.search(panel, re.sub(rb"\x1b\[[\d;?]*\w", b"", bytes(shown))))
    assert volunteer.stop().prints().startswith("Left run 'poems' at epoch")
    os.close(line)
    watching.result(60)
    os.close(screen)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


def test_bad_input_gets_one_message_with_the_cause(terminals, create):
    invite = (owner := create(ENDLESS, "--json")).prints()["invite"]
    token = terminals.run("owner", "invite", "--json").ends().prints()["token"]
    owner.stop()
    cases = {
        ("create", "absent.yaml"): "absent.yaml",
        ("create", "run.yaml", "--admission", "closed"): "give open or token",
        ("create", "run.yaml", "--nproc", 2): "Add --train",
        ("create", "run.yaml", "--checkpoint-every", 5): "with its unit",
        ("join", invite[:-5]): "cut short",
        ("join", invite, token): "Write: COLLABOPT_TOKEN=",
        ("join", invite, "--token-file", token): "collabopt_token_... cannot be read",
        ("join", invite, "--device", "cuda:99"): "the choices here are auto, cpu",
        ("join", invite, "--no-train"): "is for a trusted peer",
        ("join", invite, "--upload-mbit", 0): "upload_mbit=0.0 cannot work",
        ("join", invite, "--startup-timeout", 0.5): "works only on its owner's machine",
        ("invite", "prose"): "The runs are: 'poems'",
        ("invite", "--revoke", "abcd"): "nothing was revoked",
        ("export", "prose", "-o", "model"): "The runs created here are: 'poems'",
        ("export", "poems", "-o", "model"): "no checkpoint in",
        ("export", "run.yaml", "-o", "model"): "is no checkpoint",
    }
    commands = {words: terminals.run("owner", *words) for words in cases}
    for words, command in commands.items():
        assert cases[words] in command.ends(1).stderr
        assert command.stdout == ""
        assert token not in command.stderr


def test_help_and_making_a_token_do_not_wait_for_torch():
    code = "import sys, collabopt.cli, collabopt.app.volunteer.invites; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_best_weights_are_kept_shown_and_exported_with_their_credit(terminals, create, tmp_path):
    (tmp_path / "own").mkdir()
    # What is held out is unlike the rest, so its loss falls and then rises.
    rows = "".join(f"{n};{'ab cd ' * 4 if n < 180 else 'ba dc ' * 4}\n" for n in range(200))
    (tmp_path / "own/a.csv").write_text(f"id;text\n{rows}")
    run = ENDLESS.replace("version: 1", "version: 2").replace(
        "target_batch_size", "min_peers: 1, target_batch_size"
    )
    run = (
        run.replace("data: {", "data: {bring: Verses, ").replace("8e-3", "3e-2")
        + "eval: {every: 2}\nstop: {tokens: 2e4}\n"
    )
    assert "eval.every needs data" in create(run).ends(1).stderr
    invite = (owner := create(run, "--data", "own")).prints().split()[2]
    assert "Records: 200" in owner.stderr
    plan = terminals.run("ann", "join", invite, "--data", "own", "--dry-run")
    terminals.run("ann", "join", invite, "--data", "own", "--name", "Ann", "--threads", 1).ends()
    assert re.search(
        r"\nFiles: 1 .*\nSamples: .*\nRecords: 200\nSample: ab cd .*\nMemory: \d", plan.ends().prints()
    )
    last = int(owner.says(r"has finished at epoch (\d+)")[1])
    losses = {
        int(e): float(x) for e, x in re.findall(r"Held-out loss at epoch (\d+): (\d+\.\d+)", owner.stderr)
    }
    best = min(losses, key=losses.get)
    assert last == 40 and {0, last} <= losses.keys() and 0 < best < last

    words = "--output", "best", "--best", "--evaluate", "--data", "own", "--dtype", "fp16", "--json"
    exports = (
        terminals.run("owner", "export", invite, *words),
        terminals.run("bob", "export", invite, "-o", "live"),
    )
    status = terminals.run("bob", "status", invite, "--json").ends().prints()
    assert (status["state"], status["progress"]["tokens"]) == ("finished", 40 * 32 * 16)
    assert (status["held_out"]["epoch"], status["held_out"]["best_epoch"]) == (last, best)
    result = exports[0].ends().prints()
    assert (result["epoch"], round(result["held_out_loss"], 4)) == (best, losses[best])
    assert {tensor.dtype for tensor in load_file(tmp_path / "best/model.safetensors").values()} == {
        torch.float16
    }
    exports[1].ends()
    for name in "best", "live":
        assert "| `Ann` | 1,280 | 100.0% |" in (tmp_path / name / "README.md").read_text()
    assert (
        "trains no LoRA" in terminals.run("owner", "export", "poems", "-o", "a", "--adapter").ends(1).stderr
    )
    owner.stop()
