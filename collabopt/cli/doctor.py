"""`collabopt doctor`: whether this machine can take part in a run, and what to do if not."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from collabopt.cli.options import AsJson
from collabopt.cli.output import print_result
from collabopt.cli.signals import INTERRUPTED, ended_at_once, interrupted_once
from collabopt.errors import ConfigError

if TYPE_CHECKING:
    from collabopt.cli.findings import Finding


def doctor(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ADDRESS]...", help="Peers to try, as you would give them in initial_peers."),
    ] = None,
    initial_peers: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    host_maddrs: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS...", help="Where to listen, to try a port of your own."),
    ] = None,
    announce_maddrs: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS...", help="Where others dial, if that is not where this peer listens."),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for each peer.")] = 10.0,
    as_json: AsJson = False,
) -> None:
    """Check this machine, and say how to mend what is wrong.

    It checks the platform, versions, devices, the limit on open files and the network daemon. Given
    addresses, it also checks that they answer, that they can connect back, and how far the clocks differ.
    The exit status is 1 if a peer could not train here.
    """
    from dataclasses import asdict

    from collabopt.cli.findings import verdict

    if not 0 < timeout < math.inf:
        raise ConfigError(f"--timeout {timeout:g} cannot work: give a positive number of seconds.")
    options = {
        "initial_peers": [*(addresses or ()), *(initial_peers or ())],
        "host_maddrs": host_maddrs,
        "announce_maddrs": announce_maddrs,
    }
    findings = []
    try:
        with interrupted_once():
            for finding in _examine(options, timeout):
                findings.append(finding)
                if not as_json:
                    print(finding, flush=True)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    healthy = all(finding.status != "error" for finding in findings)
    print_result({"ok": healthy, "findings": list(map(asdict, findings))}, verdict(findings), as_json=as_json)
    raise typer.Exit(0 if healthy else 1)


def _examine(options: dict[str, list[str] | None], timeout: float) -> Iterator["Finding"]:
    """It stops at an error that the later checks would only repeat."""
    from collabopt.cli import doctor_machine as machine

    yield (system := machine.check_platform())
    if system.status == "error":
        return
    with ended_at_once(INTERRUPTED):
        versions = list(machine.check_versions())
    yield from versions
    yield machine.check_open_files()
    if any(finding.status == "error" for finding in versions):
        return
    yield machine.check_devices()

    from collabopt.cli.doctor_network import check_network

    yield from check_network(options, timeout)
