"""A run with an owner, among real peers on loopback."""

import itertools
import logging
import threading
from contextlib import ExitStack, suppress
from math import inf

import pytest
import torch

import collabopt
from collabopt import AdmissionError, ConfigError, Peer, RunNotFoundError
from collabopt.admission import Charter, Invite, OwnerKey, RevocationList, Token
from collabopt.admission.gate import default_path
from collabopt.app import owned
from collabopt.optim.base import OptimizerHandle
from collabopt.protocol.messages import STANDBY
from collabopt.swarm.allreduce.mesh import Mesh
from collabopt.swarm.rpc.link import WireLink
from collabopt.swarm.session import Session
from tests.net.contract.networks import free_address
from tests.support.reference import assert_close, assert_identical, feed, make_model, plain_training
from tests.support.swarms import eventually, in_background, together

NAME, RUN_FILE = "poems", b"task: bytes\n"


class Run:
    def __init__(self, admission, stack):
        self.key, self.stack, self.tokens = OwnerKey.generate(), stack, []
        self.charter = Charter.sign(self.key, NAME, RUN_FILE, admission=admission)

    def owner(self, **options):
        peer = self.stack.enter_context(owned.owner_peer(self.key, self.charter, **options))
        self.invite = getattr(self, "invite", None) or str(owned.invite_to(peer))
        return peer

    def token(self, role="contributor"):
        self.tokens.append(Token.issue(self.key, NAME, role=role, lifetime=3600))
        return self.tokens[-1]

    def guest(self, token=None, **options):
        return self.stack.enter_context(
            Peer.from_invite(self.invite, token=token and token.reveal(), **options)
        )

    def join(self, peer, model=None, **options):
        model = model or make_model(seed=len(self.tokens))
        inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
        member = collabopt.CollaborativeOptimizer(
            model, inner, peer=peer, **{"run_id": peer.run_id, "target_batch_size": 8} | options
        )
        member.model = model
        return self.stack.enter_context(member)


@pytest.fixture
def new_run(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path / name)
    with ExitStack() as stack:
        yield lambda admission: Run(admission, stack)


def lockstep(members, rounds):
    """One batch from each a round, given a `min_peers` of all."""
    together(
        lambda i: [feed(members[i].model, members[i], 100 * i + r, 8) for r in range(rounds)],
        range(len(members)),
    )
    return [[(100 * i + r, 8) for i in range(len(members))] for r in range(rounds)]


def keep_training(member, stop):
    with suppress(collabopt.NetworkError):
        for seed in itertools.takewhile(lambda _: not stop.wait(0.01), itertools.count()):
            feed(member.model, member, seed, 8)


def test_rounds_go_over_the_stream_that_a_member_of_a_crowd_opens_at_the_call(new_run, monkeypatch):
    monkeypatch.setattr("collabopt.swarm.session.SMALL_RUN", 1)
    openings, serve = [], Mesh.serve
    monkeypatch.setattr(Mesh, "serve", lambda *args: (openings.append(args[2]), serve(*args))[1])
    run = new_run("open")
    owner = run.join(run.owner(), make_model(), min_peers=2)
    guest = run.join(run.guest())
    start = Session._on_start

    def start_once_connected(session, order):
        """The grace is over at once here, and on a busy machine the plan could overtake the handshake."""
        if session._connects_early and not openings:
            session._tasks.call_later(0.01, start_once_connected, session, order)
        else:
            start(session, order)

    monkeypatch.setattr(Session, "_on_start", start_once_connected)
    batches = lockstep([owner, guest], 3)
    assert openings == [STANDBY]
    reference = make_model()
    assert_close(
        guest.model, plain_training(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), batches)
    )


def test_tokens_admit_and_are_refused_and_reach_no_log_or_wire(new_run, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    frames, write = [], WireLink._write
    monkeypatch.setattr(WireLink, "_write", lambda *args: (frames.append(bytes(args[2])), write(*args)))
    run = new_run("token")
    owner_peer = run.owner()
    guest_peer = run.guest(run.token())
    assert owned.fetch_charter(guest_peer) == run.charter  # before the owner has built its model
    owner = run.join(owner_peer, make_model(), min_peers=2)
    guest = run.join(guest_peer)
    batches = lockstep([owner, guest], 2)

    stranger = run.guest()
    for attempt in owned.fetch_charter, run.join:
        with pytest.raises(AdmissionError, match="admits only holders of a token"):
            attempt(stranger)
    with pytest.raises(ConfigError, match=r"Pass run_id=peer\.run_id"):
        run.join(stranger, run_id="poem")

    doomed_token = run.token()
    doomed_peer = run.guest(doomed_token)
    doomed = run.join(doomed_peer)
    errand = run.owner(initial_peers=owner_peer.addresses, client_mode=True, revocations_path=None)
    assert owned.revoke(errand, run.key, [doomed_token.id]) == 1
    eventually(lambda: not doomed.is_alive())
    with pytest.raises(AdmissionError, match=f"Token {doomed_token.id} of run 'poems' has been revoked"):
        feed(doomed.model, doomed, 0, 8)
    with pytest.raises(AdmissionError, match="has been revoked"):
        owned.fetch_charter(run.guest(doomed_token, client_mode=True))
    assert doomed_token.grant.id in RevocationList(run.charter.run, default_path(run.charter.run))

    batches += lockstep([owner, guest], 2)
    reference = make_model()
    assert_close(
        guest.model, plain_training(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), batches)
    )
    assert_identical(owner.model, guest.model)

    assert "its token has been revoked" in caplog.text and run.tokens[0].id in caplog.text
    for secret in run.key.secret, *(token.secret for token in run.tokens):
        assert secret.hex() not in caplog.text and repr(secret)[2:-1] not in caplog.text
        assert frames and not any(secret in frame for frame in frames)
    assert not any(token.reveal()[-40:] in caplog.text for token in run.tokens)


def test_the_run_outlives_its_owner_waits_for_a_trusted_peer_and_goes_back_to_its_checkpoint(
    new_run, caplog, tmp_path
):
    run, stop = new_run("open"), threading.Event()
    run.stack.callback(stop.set)
    place = {"identity_path": tmp_path / "identity", "host_maddrs": free_address()}
    owner = run.join(owner_peer := run.owner(**place))
    feed(owner.model, owner, 0, 8)
    saved = owner.state_dict()
    deputy_peer, guest_peer = run.guest(run.token("trusted")), run.guest()
    deputy, guest = run.join(deputy_peer), run.join(guest_peer)
    owner_peer.shutdown()

    for _ in range(200):
        feed(guest.model, guest, 1, 8)
    assert guest.local_epoch == 201 and deputy.load_state_from_peers() is False
    deputy_peer.shutdown()
    training = in_background(keep_training, guest, stop)
    eventually(lambda: "waiting for a trusted peer: only those coordinate this run" in caplog.text)
    late = run.guest(initial_peers=guest_peer.addresses)
    assert owned.fetch_charter(late) == run.charter and guest.local_epoch == 201

    stop.set()
    owner = run.join(run.owner(**place), make_model(seed=9))
    owner.load_state_dict(saved)
    training.result(60)

    def back_at_the_checkpoint():
        feed(guest.model, guest, 2, 8)
        OptimizerHandle(owner).follow(0)
        return 1 < guest.local_epoch == owner.local_epoch < 100 and guest.last_round is not None

    eventually(back_at_the_checkpoint)
    assert_identical(owner.model, guest.model)
    assert "No trusted peer of run 'poems' vouches for this peer's history" in caplog.text


def test_a_contributor_gives_no_history_and_fetches_no_frozen_weights_that_it_has(
    new_run, caplog, monkeypatch
):
    def with_frozen_base(seed):
        model = make_model(width=100_000)
        model[0].requires_grad_(False)
        model[2].bias.detach().fill_(seed)
        return model

    run = new_run("open")
    owner = run.join(run.owner(), with_frozen_base(0), min_peers=2)
    monkeypatch.setattr("collabopt.swarm.coordinator.probing.PROBED_BYTES", inf)  # a probe is not state
    sizes, write = [], WireLink._write
    monkeypatch.setattr(WireLink, "_write", lambda *args: (sizes.append(len(args[2])), write(*args)))
    guest = run.join(run.guest(), with_frozen_base(1))
    assert_identical(owner.model, guest.model)
    assert 0 < sum(sizes) < 1_000_000  # of 3.2 MB

    forged = guest.state_dict() | {"epoch": 1000, "samples": 10**9}
    forged["run"]["weights"]["2.bias"].fill_(666)
    guest.load_state_dict(forged)
    eventually(lambda: "vouches for this peer's history" in caplog.text)
    OptimizerHandle(guest).follow(0)
    lockstep([owner, guest], 1)
    assert (owner.local_epoch, guest.local_epoch) == (1, 1) and abs(owner.model[2].bias.item()) < 1
    assert_identical(owner.model, guest.model)


def test_a_changed_run_file_or_a_wrong_invite_gives_no_run_file(new_run):
    run = new_run("open")
    owner_peer = run.owner()
    object.__setattr__(run.charter, "run_file", b"task: evil\n")
    with pytest.raises(RunNotFoundError, match="sent a run file that the owner did not sign"):
        owned.fetch_charter(run.guest(), timeout=5)
    run.invite = str(Invite(OwnerKey.generate().run(NAME), tuple(owner_peer.addresses)))
    with pytest.raises(RunNotFoundError, match="no member answers"):
        owned.fetch_charter(run.guest(), timeout=0.2)
