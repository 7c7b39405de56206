"""A volunteer's part: from an invite to the run's end, through whatever the network does meanwhile."""

import gc
import logging
import random
import time
from contextlib import ExitStack, suppress
from typing import Any

from rich.filesize import decimal

from collabopt._util.backoff import backoff
from collabopt._util.phases import phase
from collabopt.admission import Charter, Invite, Token
from collabopt.admission.state_folder import PeerFolder
from collabopt.app import owned
from collabopt.app.runs.job import LOOKING_BYTES
from collabopt.app.storage.last_state import LastState
from collabopt.app.volunteer import steering
from collabopt.app.volunteer.devices import choose_devices, computing_dtype, describe_devices
from collabopt.app.volunteer.display import Display, Standing
from collabopt.app.volunteer.invites import join_line, reach_of
from collabopt.app.volunteer.memory import Need, describe_helping, describe_memory
from collabopt.app.volunteer.participant import Participant
from collabopt.app.volunteer.resources import Resources, Saving, describe, run_of
from collabopt.errors import ConfigError, MismatchError, NetworkError, RunNotFoundError, StateError
from collabopt.net.addresses import addresses_of, parse_initial_peers, widest_first
from collabopt.peer import Peer, invited_peer

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 120.0
REMEMBERED_MEMBERS = 8


class Volunteer:
    """Stays in a run, and joins it again whenever it is lost."""

    def __init__(
        self,
        invite: Invite,
        token: Token | None,
        folder: PeerFolder,
        resources: Resources,
        saving: Saving,
        network: dict[str, Any],
        standing: Standing,
    ) -> None:
        self._invite = invite
        self._token = token
        self._folder = folder
        self._resources = resources
        self._saving = saving
        self._network = network
        self._trusted = token is not None and token.role == "trusted"
        if not self._trusted and (saving.folder or not resources.trains):
            flag = "--checkpoint-dir" if saving.folder else "--no-train"
            raise ConfigError(
                f"{flag} is for a trusted peer. Ask the owner for a token from "
                "`collabopt invite --role trusted`, or take the model with `collabopt export`."
            )
        self._devices = choose_devices(resources.device, resources.nproc)
        self.standing = standing
        self._charter: Charter | None = None
        self._members: list[str] | None = self._recall_members()
        """Where other members were. None if this peer has never been in the run."""

    def preview(self) -> list[str]:
        """What joining would do. No weights are fetched, and other files only if they are small."""
        with ExitStack() as cleanup:
            charter = _charter_of(self._start_peer(cleanup))
        job = self._resources.job(run_of(charter))
        lines = [*describe(job, charter.run), f"Uses: {describe_devices(self._devices)}"]
        if (size := job.fetches_to_look()) <= LOOKING_BYTES and not job.data.source.is_missing:
            job.data.check()
            lines += job.data.lines()
        elif size > LOOKING_BYTES:
            lines.append(f"Samples: not read, since that would download {decimal(size)}")
        if size > LOOKING_BYTES and job.run.task != "causal-lm":  # no other has a form without its files
            return lines
        device = self._devices[0]
        model = job.outline(computing_dtype(job.run.precision, device))
        need = Need.of(job.run, model, frugal=Need.of(job.run, model).crowds(device, model))
        return [*lines, describe_memory(model, device, need), *describe_helping(job.run, model)]

    def look(self) -> None:
        """Describe the run, if this peer has never been in it. From then on it is waited for."""
        if self._members is None:
            with ExitStack() as cleanup:
                charter = _charter_of(self._start_peer(cleanup))
            log.info("%s", "\n".join(describe(self._resources.job(run_of(charter)), charter.run)))
            self._keep_members([])

    def take_part(self) -> None:
        """Until the run's end. A run that was never reached is an error; a lost one is waited for."""
        failures = 1
        mismatched: object = None
        while True:
            epoch = self.standing.epoch
            self._charter = None
            try:
                with ExitStack() as cleanup:
                    return self._stay(cleanup)
            except (NetworkError, RunNotFoundError) as error:
                if self._members is None:
                    raise
                cause = str(error)
            except StateError as error:
                if self._trusted or not self._folder.last_state.exists():
                    raise
                self._folder.last_state.unlink()
                cause = f"The state that this peer had kept is of no use. {str(error).splitlines()[0]}"
            except MismatchError as error:
                # The owner may have signed a new file. If the same one fails twice, the fault is elsewhere.
                held = self._charter and (self._charter.run_file, self._charter.admission)
                if held in (None, mismatched):
                    raise
                cause = str(error)
                mismatched = held
            failures = 1 if self.standing.epoch != epoch else failures + 1
            pause = backoff(failures, FIRST_PAUSE, LONGEST_PAUSE)
            # Spread out, or every volunteer would come back to the owner in the same instant.
            wait = random.uniform(pause / 2, pause)
            log.warning("%s\nTrying again in %.0f s.", cause, wait)
            gc.collect()  # The last model must leave the device before the next is built.
            until = time.monotonic() + wait
            while time.monotonic() < until:
                time.sleep(0.2)

    def _stay(self, cleanup: ExitStack) -> None:
        peer = self._start_peer(cleanup)
        charter = self._charter = _charter_of(peer)
        self._keep_members(self._members or [])
        job = self._resources.job(run := run_of(charter))
        log.info("%s", "\n".join(describe(job, charter.run)))
        saver = None
        if self._trusted:
            saver, _ = steering.recovered(
                self._folder, self._saving, charter.run.id, charter.run_file, self._resources, cleanup
            )
        participant = Participant(job, charter.run_file, self._resources, self._folder, cleanup)
        folder = self._folder
        last = LastState(folder.last_state, folder.all_last_states(), charter.run_file, self._saving.cache)
        # Founding would send the whole run back to its start. A saved state is held, and needs no founding.
        participant.join(peer, saver or last, may_found=False)
        if saver is not None:
            self._folder.note_serving(saver.folder.path)
            self._offer_way_in(peer)
        log.info("Joined run %r at epoch %d, as %s.", run.name, participant.opt.local_epoch, peer.peer_id)
        self.standing.last_epoch = run.stop.epochs
        while True:
            with (display := Display(self.standing)).shown():
                participant.work(display, lambda: self._note_members(participant))
            self.standing.finished = True
            if self._resources.trains:
                return
            log.info("Run %r has finished. Until Ctrl-C, this peer goes on serving it.", run.name)
            participant.stay()
            self.standing.finished = False

    def _start_peer(self, cleanup: ExitStack) -> Peer:
        given = self._network["initial_peers"] or []
        options: dict[str, Any] = self._network | {"initial_peers": [*given, *(self._members or [])]}
        folder = self._folder
        peer = invited_peer(
            self._invite, self._token, folder.revocations, identity_path=folder.identity, **options
        )
        cleanup.callback(peer.shutdown)
        try:
            with phase("Joining the network"):
                self.standing.peer_id = peer.peer_id
        except NetworkError as error:
            if (reach := reach_of(self._invite)) == "internet":
                raise
            flag = "--host-maddrs" if reach == "machine" else "--announce-maddrs"
            raise NetworkError(
                f"{error}\nThis invite works only on its owner's {reach}. "
                f"If you are elsewhere, ask for one from `collabopt create {flag} ...`."
            ) from None
        return peer

    def _offer_way_in(self, peer: Peer) -> None:
        if peer.addresses:
            log.info("This line also works while the owner is away:\n%s", join_line(owned.invite_to(peer)))
        else:
            log.warning("This trusted peer accepts no connections, so the run cannot go on through it alone.")

    # Other members are a way back in when the invite's addresses are offline.

    def _recall_members(self) -> list[str] | None:
        if (saved := self._folder.read("members", addresses=list)) is not None:
            with suppress(ConfigError):
                return list(map(str, parse_initial_peers(saved["addresses"])))
        return None

    def _note_members(self, participant: Participant) -> None:
        """The roster begins with the coordinator, which is trusted."""
        others = [c for c in participant.handle.members if c.id != self.standing.peer_id]
        places = [(c.id, address) for c in others for address in widest_first(addresses_of(c))[:1]]
        local = reach_of(self._invite) == "machine"
        found = [
            f"{address}/p2p/{peer_id}" for peer_id, address in places if local or not address.is_loopback
        ]
        if found:
            self._keep_members(found[:REMEMBERED_MEMBERS])

    def _keep_members(self, addresses: list[str]) -> None:
        if addresses != self._members:
            try:
                self._folder.write("members", addresses=addresses)
            except StateError as error:
                log.warning("%s After a restart, only the invite's addresses may be known.", error)
            self._members = addresses


def _charter_of(peer: Peer) -> Charter:
    with phase("Fetching the run file"):
        return owned.fetch_charter(peer)
