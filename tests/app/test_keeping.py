"""A real organiser's work outlasts kills, full disks, damaged files and slips."""

import os
import pty
import re
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager, suppress

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks.testnet import why_unavailable
from collabopt.optim.storage import checkpoints
from collabopt.optim.storage.checkpoints import CheckpointFolder
from collabopt.optim.storage.commit_log import read_mark
from tests.app import crashes
from tests.app.crashes import RUN, Organiser, Reference, Volunteer, resumed_epoch
from tests.support.commands import Terminals
from tests.support.swarms import eventually


@pytest.fixture
def organiser(tmp_path):
    with closing(Terminals(tmp_path)) as terminals:
        yield Organiser(terminals)


@pytest.fixture(scope="module")
def reference():
    return Reference()


def train_to(epoch, owner, volunteer):
    volunteer.last_epoch = epoch
    owner.until(lambda: volunteer.opt.local_epoch == epoch)


def saved(folder):
    return [kept.head.epoch for kept in CheckpointFolder(folder).kept()]


def test_a_killed_organiser_goes_on_from_the_last_round_with_plain_pytorchs_weights(tmp_path):
    seen = crashes.play(tmp_path, kills=4, seed=1)
    assert seen["lost none"] + seen["lost one round"] == 4


def test_a_closed_terminal_saves_and_a_restart_remembers_where(organiser, reference, tmp_path):
    terminals = organiser.terminals
    screen, line = pty.openpty()
    owner = organiser.start("--checkpoint-dir", "first", stderr=os.ttyname(line), TERM="xterm")
    with closing(Volunteer(owner.prints()["invite"], last_epoch=5)) as volunteer:
        train_to(5, owner, volunteer)
        os.close(line)
        os.close(screen)
        owner.stop(signal.SIGHUP)
        reference.check(organiser.recovered(tmp_path / "first"))
        assert saved(tmp_path / "first") and organiser.recovered(tmp_path / "first")["epoch"] == 5

        owner = organiser.start()
        assert (owner.prints()["epoch"], owner.prints()["checkpoints"]) == (5, str(tmp_path / "first"))
        (tmp_path / "other.yaml").write_text(RUN.replace("poems", "prose"))
        other = "create", "other.yaml", "--checkpoint-dir", "first"
        assert "holds the checkpoints of run 'poems'" in terminals.run("owner", *other).ends(1).stderr
        refused = terminals.run("stranger", "create", "run.yaml", "--checkpoint-dir", "first").ends(1)
        assert "another owner's run 'poems'" in refused.stderr
        train_to(8, owner, volunteer)
        owner.stop(signal.SIGKILL)

        owner = organiser.start("--checkpoint-dir", "second")
        assert resumed_epoch(owner) >= 7
        train_to(12, owner, volunteer)
        owner.stop()
        owner = organiser.start("--checkpoint-dir", "first")
        assert resumed_epoch(owner) == 12, "an old command line does not take the run back"
        owner.stop()
    assert saved(tmp_path / "first") and saved(tmp_path / "second")
    shutil.move(tmp_path / "first", tmp_path / "unplugged")
    assert re.search(r"had reached epoch 12, but .*first holds none of it", organiser.start().ends(1).stderr)


@contextmanager
def filled(folder):
    with open(folder / "filler", "wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    yield
    (folder / "filler").unlink()


@pytest.mark.root
@pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))
def test_a_full_disk_costs_no_training_and_is_never_passed_over_in_silence(organiser, tmp_path):
    (disk := tmp_path / "owner").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], check=True)
    try:
        owner = organiser.start("--train", "--threads", 1, "--checkpoint-every", "0.2s")
        owner.says("Saved epoch")
        with filled(disk):
            # Ending a segment or a checkpoint frees a little, which the log then fills.
            owner.says("The log in .* cannot be written: No space left")
            owner.says("could not be written: No space left.* tried again")
            owner.says("position-0.json cannot be written.* Training goes on")
            before = saved(organiser.folder / "checkpoints")
            export = organiser.terminals.run("owner", "export", "poems", "-o", "early", "--json").ends()
            assert export.prints()["epoch"] < export.prints()["reached"]
            assert "holds it only up to epoch" in export.stderr
        owner.until(lambda: saved(organiser.folder / "checkpoints")[0] >= export.prints()["reached"])
        assert min(before) in saved(organiser.folder / "checkpoints")
        owner.stop()

        last = organiser.recovered()["epoch"] + 30
        owner = organiser.start(run_file=RUN + f"stop: {{epochs: {last}}}")
        invite = owner.prints()["invite"]
        with (
            filled(disk),
            closing(Volunteer(invite, RUN + f"stop: {{epochs: {last}}}", last_epoch=last)) as ann,
        ):
            train_to(last, owner, ann)
            owner.says("tried again")
            assert "has finished" not in owner.stderr
        owner.says(f"(?s)Saved epoch {last}.*has finished")
        owner.stop()

        owner = organiser.start()
        invite = owner.prints()["invite"]
        with filled(disk), closing(Volunteer(invite, last_epoch=last + 3)) as ann:
            train_to(last + 3, owner, ann)
            owner.says("cannot be written: No space left")
            os.kill(owner.pid, signal.SIGTERM)
            assert re.search(
                rf"had reached epoch \d+, and its last checkpoint is epoch {last}", owner.ends(1).stderr
            )
        with filled(disk):
            owner = organiser.start()
            assert resumed_epoch(owner) == last
            assert f"had reached epoch {last + 3}" in owner.stderr
            owner.stop()
    finally:
        organiser.terminals.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_with_any_one_file_cut_short_the_run_goes_on_whole_or_says_what_is_wrong(
    organiser, reference, tmp_path
):
    owner = organiser.start("--checkpoint-every", "0.01s", "--keep", 2)
    with closing(Volunteer(owner.prints()["invite"], last_epoch=0)) as volunteer:
        for epoch in (2, 4, 6):
            train_to(epoch, owner, volunteer)
            owner.says(f"Saved epoch {epoch} ")
        owner.stop()
        owner = organiser.start()
        train_to(10, owner, volunteer)
        eventually(lambda: organiser.recovered()["epoch"] == 10)
        eventually(lambda: read_mark(CheckpointFolder(organiser.folder / "checkpoints").mark).epoch == 10)
        owner.stop(signal.SIGKILL)
    shutil.copytree(home := tmp_path / "owner", whole := tmp_path / "whole")
    files = [path.relative_to(whole) for path in sorted(whole.rglob("*")) if path.is_file()]
    last_log = max(file for file in files if file.suffix == ".log")
    older = [file for file in files if file.parent.name == "older"]
    assert older and {"record.sqlite", "served.json", "saved-run.yaml"} <= {file.name for file in files}

    for file in (file for file in files if file not in older[1:]):
        shutil.rmtree(home)
        shutil.copytree(whole, home)
        os.truncate(home / file, (home / file).stat().st_size * 9 // 10 if file == last_log else 20)
        owner = organiser.start()
        if file.name in ("owner.key", "identity.key", "charter"):
            assert file.name in owner.ends(1).stderr
        else:
            assert resumed_epoch(owner) == (9 if file == last_log else 10), file
            assert ("had reached epoch 10" in owner.stderr) == (file == last_log)
            owner.stop()
        reference.check(organiser.recovered())
        assert len(saved(organiser.folder / "checkpoints")) >= len(saved(whole / last_log.parents[1])) - 1


def test_a_diverged_run_is_told_taken_back_and_steered_and_everyone_follows(organiser, reference, tmp_path):
    terminals = organiser.terminals
    owner = organiser.start("--checkpoint-every", "0.01s", "--keep", 1)
    invite = owner.prints()["invite"]
    token = terminals.run("owner", "invite", "--role", "trusted", "--json").ends().prints()["token"]
    with closing(Volunteer(invite, last_epoch=24)) as volunteer:
        train_to(24, owner, volunteer)
        owner.says("Saved epoch 24 ")
        assert "seems to diverge" not in owner.stderr
        assert "Stop that `collabopt create`" in terminals.run("owner", "rollback", "--to", 24).ends(1).stderr
        owner.stop()

    wild = RUN.replace("8e-3", "1") + "codec: int8"
    owner = organiser.start("--checkpoint-every", "0.01s", "--keep", 1, run_file=wild)
    owner.prints()
    assert re.search(
        r"(?s)codec goes from None to int8.*rate jumps from 0.008 to 1, .*goes on from", owner.stderr
    )
    deputy = terminals.run("deputy", "join", invite, "--no-train", "--token", token, "--json")
    deputy.says("Joined run")
    with closing(Volunteer(invite, wild, last_epoch=70)) as volunteer:
        train_to(70, owner, volunteer)
        sound = int(owner.says(r"(?s)Training seems to diverge.*collabopt rollback poems --to (\d+)")[1])
        owner.stop()
        listed = terminals.run("owner", "rollback", "--json").ends().prints()["checkpoints"]
        assert sound == 24 and sound in [row["epoch"] for row in listed] and len(listed) <= 4
        assert "It can go back to epoch 0, " in terminals.run("owner", "rollback", "--to", 99).ends(1).stderr
        back = terminals.run("owner", "rollback", "poems", "--to", sound, "--json").ends().prints()
        assert (back["epoch"], back["generation"]) == (sound, 1)

        volunteer.last_epoch = 0
        # Under the same file, those who stayed on the longer history follow without a restart.
        owner = organiser.start(run_file=wild)
        deputy.says(f"rolled run 'poems' back. This peer leaves epoch 70, and goes on from epoch {sound}")
        assert volunteer.opt.load_state_from_peers() and volunteer.opt.local_epoch == sound
        deputy.says(f"Saved epoch {sound} .*generation-1")
        owner.stop()

    owner = organiser.start()
    with closing(Volunteer(owner.prints()["invite"], last_epoch=sound + 6, name="Bob")) as volunteer:
        train_to(sound + 6, owner, volunteer)
        reference.check(volunteer.opt.state_dict())
        deputy.until(lambda: len(re.findall("Joined run", deputy.stderr)) == 2)
        status = terminals.run("owner", "status", invite, "--json").ends().prints()
    credit = {row["name"]: row["samples"] for row in (*status["peers"], *status["gone"]) if row["samples"]}
    assert credit == {"Ann": sound * crashes.BATCH, "Bob": 6 * crashes.BATCH}
    assert status["samples"] == sum(credit.values())
    assert {"rolled_back", "warning", "changed"} <= {event["kind"] for event in status["events"]}
    assert deputy.stop().prints()["epoch"] == sound + 6
    owner.stop()
    newest = checkpoints.read(CheckpointFolder(organiser.folder / "checkpoints").kept()[0].path)
    assert [(origin["kind"], origin["epoch"]) for origin in newest.origins] == [("rollback", sound)]

    # A new run begins from those weights, and the same command restarts it.
    (tmp_path / "next.yaml").write_text(RUN.replace("poems", "prose"))
    line = "create", "next.yaml", "--from", "poems", "--json", "--host-maddrs", "/ip4/127.0.0.1/tcp/0"
    owner = terminals.run("owner", *line)
    terminals.run("cy", "export", owner.prints()["invite"], "-o", "first.safetensors").ends()
    assert_close(load_file(tmp_path / "first.safetensors"), reference.at(sound + 6), rtol=0, atol=0)
    owner.stop(signal.SIGKILL)
    owner = terminals.run("owner", *line)
    assert owner.prints()["epoch"] == 0 and "--from is not read again" in owner.stderr
    owner.stop()
    [prose] = tmp_path.glob("owner/runs/prose-*/owner/checkpoints")
    shutil.rmtree(prose)
    assert "has no checkpoint 0" in terminals.run("owner", "rollback", "prose", "--to", 0).ends(1).stderr
    assert "has trained already" in organiser.start("--from", "prose").ends(1).stderr


@pytest.mark.parametrize(
    "method",
    [
        "method: {name: diloco, sync_every: 4, fragments: 2}\ncodec: topk\naggregator: centered_clip",
        "method: {target_batch_size: 8}\ncodec: powersgd\naggregator: mean",
    ],
    ids=["diloco", "powersgd"],
)
def test_a_log_is_replayed_under_its_own_file_though_the_next_start_has_another(organiser, method):
    run_file = re.sub("(?m)^(method|aggregator).*$", "", RUN) + method
    owner = organiser.start(run_file=run_file)
    with closing(Volunteer(owner.prints()["invite"], run_file, last_epoch=5)) as volunteer:
        train_to(5, owner, volunteer)
        eventually(lambda: organiser.recovered()["epoch"] == 5)
        owner.stop(signal.SIGKILL)
        theirs = volunteer.opt.state_dict()
    assert not saved(organiser.folder / "checkpoints")
    ours = organiser.recovered()
    assert ours["commit"] == theirs["commit"]
    assert_close(ours["run"]["weights"], theirs["run"]["weights"], rtol=0, atol=0)

    owner = organiser.start(run_file=re.sub("topk|powersgd", "none", run_file).replace("8e-3", "1e-3"))
    assert resumed_epoch(owner) == ours["epoch"]
    owner.stop()
    changed = organiser.recovered()["run"]
    assert_close(changed["weights"], ours["run"]["weights"], rtol=0, atol=0)
    assert changed["optimizer"]["groups"][0]["lr"] == pytest.approx(
        ours["run"]["optimizer"]["groups"][0]["lr"] / 8
    )
