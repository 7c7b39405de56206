"""What a person at a terminal sees of a long wait."""

import asyncio
import io
import logging
import re
from math import inf

import pytest
import torch
from torch import nn

from collabopt import NetworkError, Peer
from collabopt._util import phases, progress
from collabopt.swarm.rpc.link import Link
from tests.net.contract.networks import closed_port, unknown_peer_id
from tests.support.reference import feed, make_model
from tests.support.swarms import eventually, in_background

BAR = r"\[#+-+\] \[\d+ s\] Run '.*': waiting for the run's state \(\d of 8 MB\)"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def screen(monkeypatch):
    """Gives the function that plugs a terminal in, since pytest replaces the stream after its fixtures."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")

    def plug_in(stream):
        monkeypatch.setattr("sys.stderr", stream)
        return stream

    return plug_in


def test_a_waiting_step_shows_one_line_and_takes_it_away(swarm, screen):
    terminal, first = screen(Terminal()), swarm.join(make_model(), target_batch_size=8, min_peers=2)
    waiting = in_background(feed, first.model, first, 0, 8)
    eventually(lambda: "min_peers is 2, and 1 ready" in terminal.getvalue())
    second = swarm.join(make_model(), target_batch_size=8)
    feed(second.model, second, 1, 8)
    waiting.result(60)
    assert "\n" not in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K\r")


def test_a_download_shows_a_bar_when_joining_and_when_reloading(swarm, screen, monkeypatch):
    def join(value):
        return swarm.join(nn.ParameterDict({"w": torch.randn(1 << 21) + value}), target_batch_size=1)

    receive, chunks = Link.receive_data, []

    async def stall_halfway(link, *args):
        chunks.append(await receive(link, *args))
        while len(chunks) == 2 and "#-" not in terminal.getvalue():
            await asyncio.sleep(0.01)
        return chunks[-1]

    monkeypatch.setattr("collabopt.swarm.coordinator.probing.PROBED_BYTES", inf)  # a probe is not state
    terminal, _ = screen(Terminal()), join(0)
    monkeypatch.setattr(Link, "receive_data", stall_halfway)
    late = join(1)
    assert re.search(BAR, terminal.getvalue())
    terminal, chunks = screen(Terminal()), []
    late.model["w"].detach().zero_()
    assert late.load_state_from_peers()
    assert re.search(BAR, terminal.getvalue())


def test_a_peer_that_waits_for_the_network_shows_it(screen):
    terminal = screen(Terminal())
    with closed_port() as address, pytest.raises(NetworkError):
        Peer(f"{address}/p2p/{unknown_peer_id()}", startup_timeout=0.3).start()
    assert "Joining the network" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K\r")


def test_the_line_fits_the_terminal_holds_no_escapes_and_can_be_silenced(screen, caplog):
    def shown(stream):
        screen(stream)
        with (line := progress.ProgressLine()):
            line.show("\x1b]0;title\x07\n" + "x" * 200)
        return stream.getvalue()

    text = shown(Terminal()).split("\x1b[K\r")[0].removeprefix("\r")
    assert text.isprintable() and len(text) == 99
    assert shown(io.StringIO()) == ""
    with caplog.at_level(logging.ERROR, "collabopt"):
        assert shown(Terminal()) == ""


def test_a_long_phase_shows_how_far_it_is_on_a_terminal_or_else_in_the_log(screen, monkeypatch, caplog):
    monkeypatch.setattr(phases, "QUIET_SECONDS", 0)
    monkeypatch.setattr(phases, "SHORTEST_GAP", 0)
    caplog.set_level(logging.INFO, "collabopt")
    terminal = screen(Terminal())
    with phases.phase("Loading"), phases.phase("Downloading a", 4 * 10**6, lambda: 10**6):
        eventually(
            lambda: re.search(r"\[#{5}-{15}\] \[\d+ s\] Downloading a \(1 of 4 MB\)", terminal.getvalue())
        )
    assert terminal.getvalue().endswith("\r\x1b[K\r") and not caplog.text

    log = screen(io.StringIO())
    with phases.phase("Reading"):
        for total in ("1,500", "3,000"):
            phases.advance(1500, "tokens")
            eventually(lambda: f"s] Reading ({total} tokens)" in caplog.text)  # noqa: B023
    assert log.getvalue() == ""
