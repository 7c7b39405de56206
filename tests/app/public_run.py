"""A public run from start to finish, on test hosts, with nothing but the lines that the commands print.

The tests play it with the byte-level task, and scripts/public-run with SmolLM2 on chats.
"""

import re
import shlex
import signal
from contextlib import closing

from benchmarks.testnet import Network
from tests.support.commands import Terminals
from tests.support.swarms import PATIENCE

COUNTED = r"own share [1-9]\d*%"
JOINED = r"Joined run .* at epoch (?P<epoch>\d+), as (?P<peer>\w+)\."


def play(run_file, folder, *, epochs, patience=PATIENCE, tell=lambda news: None, data="", exporting=""):
    """Train for at least `epochs`, and give what `collabopt export` reports, under the flags `exporting`."""
    data = data and f"--data {shlex.quote(data)}"
    with Network() as network, closing(Terminals(folder, patience)) as terminals:
        server = network.add_host("server")
        hosts = {name: network.add_host(name, nat=name == "laptop") for name in ("laptop", "node", "desktop")}

        create = f"collabopt create {shlex.quote(str(run_file))} --admission token {data}"
        owner = terminals.paste("owner", f"{create} --checkpoint-every 2s --keep 2", server)
        invite = re.search(r"collabopt_invite_\w+", owner.prints())[0]
        tell(f"The owner prints: {owner.prints()}")

        def saved_epoch():
            return max(map(int, re.findall(r"Saved epoch (\d+)", owner.stderr)), default=0)

        invitations = {name: terminals.paste("owner", "collabopt invite", server) for name in hosts}
        lines = {name: invitation.ends().prints() for name, invitation in invitations.items()}
        lines = {name: line.replace(" join ", f" join {data} ") for name, line in lines.items()}
        lines["node"] = lines["node"].replace(" join ", " join --nproc 2 --device cpu ")
        volunteers = {name: terminals.paste(name, lines[name], hosts[name]) for name in hosts}
        for name, volunteer in volunteers.items():
            volunteer.says(COUNTED)
            tell(f"The {name} has contributed.")
        assert "outbound connections only" in volunteers["laptop"].stderr
        assert "as one node of 2 ranks" in volunteers["node"].stderr
        children = [child for volunteer in volunteers.values() for child in volunteer.children]
        assert len(children) >= 4, "three daemons and a rank"
        assert not any("collabopt_token" in f"{child.cmdline()} {child.environ()}" for child in children)

        killed = volunteers["desktop"].stop(signal.SIGKILL)
        last_seen = max(saved_epoch(), *map(int, re.findall(r" epoch (\d+)", killed.stderr)))
        owner.until(lambda: saved_epoch() > last_seen + 1)
        tell(f"The desktop was killed, and the run has gone on to epoch {saved_epoch()}.")
        returned = volunteers["desktop"] = terminals.paste("desktop", lines["desktop"], hosts["desktop"])
        returned.says(COUNTED)
        assert returned.says(JOINED)["peer"] == killed.says(JOINED)["peer"]
        assert int(returned.says(JOINED)["epoch"]) > last_seen
        tell("The desktop is back under its own identity.")

        owner.until(lambda: saved_epoch() >= epochs)
        for name, volunteer in volunteers.items():
            tell(f"The {name} prints: {volunteer.stop().prints()}")
            assert re.fullmatch(r"Left run .* gave [1-9][\d,]* samples\.", volunteer.prints())
        export = f"collabopt export {invite} --output model --evaluate --json {data} {exporting}"
        exported = terminals.paste("owner", export, server).ends().prints()
        owner.stop()

        assert exported["epoch"] >= epochs
        assert len(list(folder.glob("owner/runs/*/owner/checkpoints/epoch-*.safetensors"))) == 2
        assert not any("collabopt_token" in command.stderr for command in terminals.started)
        return exported
