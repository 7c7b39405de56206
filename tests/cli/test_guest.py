"""`collabopt join` on a machine that its owner uses: hours, battery, priority, pauses, a closed terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from collabopt import ConfigError
from collabopt._util.files import atomic_write
from collabopt.app.volunteer import priority
from collabopt.app.volunteer.controls import Hours
from collabopt.protocol.rows import Event
from collabopt.swarm.record.core import credit_in
from collabopt.swarm.record.store import Store
from tests.app.public_run import JOINED
from tests.support.commands import CHECKOUT, Terminals
from tests.support.swarms import eventually

RUN = """
version: 2
name: poems
task: byte-lm
model: {width: 16, layers: 1, heads: 2}
data: {context: 16}
method: {name: collaborative, target_batch_size: 32, min_peers: 1}
"""
COUNTED = "counted yes"
SESSION = Path("/proc/self/autogroup")
on_linux = sys.platform == "linux"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guests")
    (folder / "run.yaml").write_text(RUN)
    with closing(Terminals(folder)) as terminals:
        flags = "--admission", "token", "--host-maddrs", "/ip4/127.0.0.1/tcp/0", "--json"
        invite = terminals.run("owner", "create", "run.yaml", *flags).prints()["invite"]

        def token():
            return terminals.run("owner", "invite", "--json").ends().prints()["token"]

        [record] = eventually(lambda: list(folder.glob("owner/runs/*/owner/record.sqlite")))
        yield SimpleNamespace(terminals=terminals, invite=invite, token=token, record=record)


class Laptop:
    """Its processes have the clock and the battery that are set here, two hours east of Greenwich."""

    def __init__(self, folder, time):
        self._file, self._state = folder / "laptop.json", {"plugged": True}
        self.set(time=time)

    def set(self, *, time=None, **state):
        if time is not None:
            state["time"] = datetime.fromisoformat(f"2030-01-{time}+02:00").astimezone(UTC).timestamp()
        self._state |= state
        atomic_write(self._file, json.dumps(self._state).encode())

    def popen(self, words, env, **options):
        path = os.pathsep.join(map(str, [Path(__file__).with_name("laptop"), CHECKOUT]))
        ours = {"PYTHONPATH": path, "LAPTOP": str(self._file), "TZ": "EET-2"}
        return subprocess.Popen(words, env=env | ours, **options)


def assert_holds_nothing(command):
    """Without torch in the process, there is no memory or context on any GPU."""
    assert command.children == []
    if on_linux:
        assert "libtorch" not in Path(f"/proc/{command.pid}/maps").read_text()


def test_a_node_pauses_by_hand_and_on_battery_and_keeps_its_identity_and_its_credit(run, tmp_path):
    def ask(*words):
        return run.terminals.run("ann", *words)

    laptop = Laptop(tmp_path, "01T12:00")
    (token := tmp_path / "token").write_text(run.token())
    flags = f"--token-file {token} --nproc 2 --pause-on-battery --low-priority --stop-after 8h --json"
    flags += " --device cpu"
    node = run.terminals.paste("ann", f"collabopt join {run.invite} {flags}", laptop)
    lowered = set()

    def is_counted(visits):
        """It lifts each lowered session again, or a busy machine would leave the node no time at all."""
        for pid in (node.pid, *(child.pid for child in node.children)):
            with suppress(OSError):
                if (session := Path(f"/proc/{pid}/autogroup")).read_text().endswith(" 19\n"):
                    lowered.add(pid)
                    session.write_text("0")
        return re.search(f"(?s)(Joined run.*{COUNTED}.*){{{visits}}}", node.stderr)

    node.until(lambda: is_counted(1))
    assert re.match(r"\S+ Starting\..*\n\S+ Stops at 20:00:00 on 2030-01-01\.", node.stderr)
    token.unlink()
    processes = [psutil.Process(node.pid), *(children := node.children)]
    assert len(children) == 2, "a rank and the daemon"
    ids = [t.id for p in processes for t in p.threads()] if on_linux else [p.pid for p in processes]
    assert {os.getpriority(os.PRIO_PROCESS, each) for each in ids} == {19}
    assert len(lowered) == (2 if SESSION.exists() else 0), "each rank's session"

    assert "The runs are: 'poems'" in ask("pause", "prose").ends(1).stderr
    assert ask("pause").ends().prints() == "Run 'poems': paused until `collabopt resume`."
    assert_holds_nothing(node)
    assert not any(child.is_running() for child in children)
    assert "collabopt_token" not in str(psutil.Process(node.pid).environ())
    laptop.set(plugged=False)
    [answer] = ask("resume", "poems", "--json").ends().prints()["joins"]
    assert answer == {"run": "poems", "paused": "until the machine is plugged in"}

    laptop.set(plugged=True)
    node.until(lambda: is_counted(2))
    laptop.set(plugged=False)
    node.says(r"(?s)Going on.*Paused until the machine is plugged in")
    assert_holds_nothing(node)
    laptop.set(time="01T20:00")
    result = node.ends().prints()
    assert "--stop-after is over" in node.stderr
    assert [peer for _, peer in re.findall(JOINED, node.stderr)] == [result["peer_id"]] * 2
    assert "No `collabopt join` is running" in ask("resume").ends(1).stderr

    def credit():
        return sum(row.samples for row in credit_in(run.record) if row.person.id == result["peer_id"])

    eventually(lambda: credit() >= result["samples"] > 0)
    assert credit() - result["samples"] <= 2 * 64, "a round may be committed as it leaves, each time"
    events = [row for row in Store(run.record).read() if isinstance(row, Event)]
    assert {event.kind for event in events if event.peer == result["peer_id"]} == {"joined", "left"}


def test_it_keeps_to_its_hours_and_a_later_visit_shows_the_total(run, tmp_path):
    laptop, token = Laptop(tmp_path, "01T21:59"), run.token()
    line = f"COLLABOPT_TOKEN={token} collabopt join {run.invite} --hours 22-7 --json"
    night = run.terminals.paste("bob", line, laptop)
    night.says(r"(?s)Trains from 22:00 to 07:00.*Run 'poems', signed.*Paused until 22:00")
    assert_holds_nothing(night)
    assert "Joined run" not in night.stderr
    laptop.set(time="01T22:00")
    night.says(COUNTED)
    laptop.set(time="02T07:00")
    night.says(rf"(?s){COUNTED}.*Paused until 22:00")
    assert_holds_nothing(night)
    first = night.stop(signal.SIGHUP).prints()
    assert first["samples"] > 0

    screen, terminal = pty.openpty()
    variables = {"COLLABOPT_TOKEN": token, "TERM": "xterm"}
    day = run.terminals.run("bob", "join", run.invite, "--json", stderr=os.ttyname(terminal), **variables)
    shown = bytearray()

    def is_ranked():
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        panel = rb"total +([\d,]+) samples over all visits \(rank \d of \d\)\s+counted +yes"
        totals = re.findall(panel, re.sub(rb"\x1b\[[\d;?]*\w", b"", bytes(shown)))
        return totals and int(totals[-1].replace(b",", b"")) > first["samples"]

    day.until(is_ranked)
    os.close(terminal)
    os.close(screen)
    second = day.stop(signal.SIGHUP).prints()
    assert second["peer_id"] == first["peer_id"]
    assert second["total_samples"] > first["samples"]
    assert 1 <= second["rank"] <= second["helpers"]


@pytest.mark.parametrize(("own", "within"), [(19, "19"), (0, "3")])
def test_a_lowered_terminal_gets_its_priority_back(tmp_path, monkeypatch, own, within):
    (session := tmp_path / "autogroup").write_text("/autogroup-6 nice 3\n")
    monkeypatch.setattr(priority, "_SESSION", session)
    monkeypatch.setattr(os, "getpriority", lambda *_: own)
    with pytest.raises(KeyboardInterrupt), priority.session_lowered():
        assert session.read_text().split()[-1] == within
        raise KeyboardInterrupt
    assert session.read_text().split()[-1] == "3"


def test_the_time_runs_out_in_the_middle_of_a_wait(run):
    flags = "--stop-after", "1s", "--startup-timeout", 600, "--json"
    owner = psutil.Process(run.terminals.started[0].pid)
    token = run.token()
    owner.suspend()
    try:
        guest = run.terminals.run("cy", "join", run.invite, *flags, COLLABOPT_TOKEN=token).ends()
    finally:
        owner.resume()
    assert "--stop-after is over" in guest.stderr
    assert (guest.prints()["finished"], guest.prints()["samples"]) == (False, 0)


@pytest.mark.parametrize(
    ("text", "inside", "outside", "next_start"),
    [
        ("22-7", ["22:00", "00:00", "06:59"], ["07:00", "21:59"], "22:00"),
        ("9:30 \N{EN DASH} 17:00", ["09:30", "16:59"], ["09:29", "17:00"], "09:30"),
        ("19-24, 12-13", ["12:30", "23:59"], ["00:00", "11:59"], "12:00"),
        ("22-0", ["23:59"], ["00:00"], "22:00"),
        ("0-24", ["00:00", "23:59"], [], None),
    ],
)
def test_hours_include_their_start_and_may_cross_midnight(text, inside, outside, next_start):
    def minute(clock):
        return 60 * int(clock[:2]) + int(clock[3:])

    hours = Hours.parse(text)
    assert [hours.next_start(minute(at)) for at in inside] == [None] * len(inside)
    assert [hours.next_start(minute(at)) for at in outside] == [minute(next_start) for _ in outside]


@pytest.mark.parametrize(
    "text", ["", "8", "7-7", "10pm-7am", "22-25", "22:60-7", "1-2-3", "22-7,", "24:30-7"]
)
def test_other_hours_are_refused(text):
    with pytest.raises(ConfigError, match="two different times on a 24-hour clock"):
        Hours.parse(text)
