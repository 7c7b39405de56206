"""One stay in a run: building the model, joining, and then training or only following."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from collabopt._util.interrupts import uninterrupted
from collabopt._util.phases import phase
from collabopt._util.torch_private import load_compiler
from collabopt.admission.state_folder import PeerFolder
from collabopt.app.runs import Job
from collabopt.app.runs.training import steps_locally
from collabopt.app.storage.last_state import LastState
from collabopt.app.volunteer.alarms import Alarms
from collabopt.app.volunteer.devices import choose_devices, describe_devices
from collabopt.app.volunteer.display import Display, Standing
from collabopt.app.volunteer.evaluation import Evaluator
from collabopt.app.volunteer.feeds import LeasedFeed
from collabopt.app.volunteer.memory import Need, describe_memory, explained
from collabopt.app.volunteer.ranks import Followers
from collabopt.app.volunteer.resources import Resources
from collabopt.app.volunteer.trainer import Assignment, Trainer
from collabopt.optim.base import OptimizerHandle
from collabopt.optim.ddp.optimizer import DDPOptimizer
from collabopt.optim.engine.driver import while_waiting
from collabopt.optim.report import RoundReport
from collabopt.optim.state.tensors import Deployment
from collabopt.optim.storage.saver import Saver
from collabopt.peer import Peer, handle_of

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.2
"""Short, because a signal that reaches another thread does not end a wait."""
_ALL_THREADS = torch.get_num_threads()

load_compiler()


class Participant:
    """`cleanup` ends the stay: it leaves the run, and stops the node's other ranks."""

    opt: Any
    """The swarm optimizer, once joined. On a node it is inside `_stepped`."""
    _stepped: Any

    @explained("built the model and read the data")
    def __init__(
        self,
        job: Job,
        run_file: bytes,
        resources: Resources,
        folder: PeerFolder | None,
        cleanup: ExitStack,
        *,
        shown: bool = False,
    ) -> None:
        """`shown` says that its user has been told what the data holds."""
        self._job = job
        self._cleanup = cleanup
        self._trainer: Trainer | None = None
        self._followers: Followers | None = None
        self._alarms: Alarms | None = None
        self._feed: LeasedFeed | None = None
        self._evaluator: Evaluator | None = None
        self._has_shown_data = shown
        if not resources.trains:
            torch.set_num_threads(resources.threads or _ALL_THREADS)
            self.model = job.build_model()
            Need.of(job.run, self.model, trains=False).check(torch.device("cpu"))
            self._optimizer = job.build_optimizer(self.model)
            return
        assert folder is not None
        devices = choose_devices(resources.device, resources.nproc)
        own, *others = (
            Assignment(
                run_file=run_file,
                data=resources.data,
                max_download=resources.max_download,
                seat=folder.path,
                device=str(device),
                threads=max((resources.threads or _ALL_THREADS) // len(devices), 1),
                batch_size=resources.batch_size,
                rank=rank,
                ranks=len(devices),
            )
            for rank, device in enumerate(devices)
        )
        # Which shard this peer should fetch, only the run can say.
        if not (job.data.is_sharded and job.data.source.downloads):
            job.data.check()
            self._show_data()
        self._feed = LeasedFeed(job) if job.run.version > 1 else None
        self._ranks = len(devices)
        self._followers = Followers(others, cleanup, self._feed) if others else None
        trainer = self._trainer = Trainer(job, own, self._feed)
        cleanup.callback(trainer.position.close)
        self.model, self._optimizer = trainer.model, trainer.optimizer
        if self._followers is not None:
            with phase("Waiting for the other ranks to start"):
                self._followers.meet(own)
            if steps_locally(job.run):
                self._followers.guard(trainer.optimizer)
        log.info(
            "Uses: %s, %s, %s, %s.\n%s",
            describe_devices(devices),
            "1 thread" if own.threads * own.ranks == 1 else f"{own.threads * own.ranks} threads",
            trainer.describe(),
            "on parts of the data that the run leases to it"
            if self._feed
            else f"from sample {trainer.position.samples} of its own stream",
            describe_memory(self.model, devices[0], trainer.need),
        )

    def _show_data(self) -> None:
        if not self._has_shown_data:
            self._has_shown_data = True
            log.info("%s", "\n".join(self._job.data.lines()))

    @explained()
    def join(self, peer: Peer, storage: Saver | LastState | None = None, *, may_found: bool) -> None:
        """Until the model holds the run's state. Only a trusted peer has a `Saver`."""
        kind, options = self._job.method()
        options |= {"peer": peer, "run_id": peer.run_id, "join_only": not may_found}
        options |= self._trainer.options if self._trainer else {}
        self._peer_id = peer.peer_id
        handle_of(peer).enlist_volunteers(self._job.run.duty)
        saver = self._saver = storage if isinstance(storage, Saver) else None
        deployment = Deployment(ranks=0 if self._trainer is None else 1)
        if storage is not None:
            deployment = replace(deployment, resume=storage.resume)
        if saver is not None:
            deployment = replace(deployment, on_commit=saver.log.append)
            handle_of(peer).keep_record(saver.record)
            options["on_round"] = self._note_round
            if self._job.run.eval.every and not self._job.data.source.is_missing:
                self._evaluator = Evaluator(self._job, saver)
                self._cleanup.callback(self._evaluator.stop)
        shared = self._job.shared(self.model)
        create: Any = kind if self._followers is None else partial(DDPOptimizer, inner=kind)
        self._stepped = deployment.build(self._optimizer, partial(create, shared, self._optimizer, **options))
        self.opt = self._stepped if self._followers is None else self._stepped.opt
        if isinstance(storage, LastState):  # once it has left, so that no round waits for the disk
            self._cleanup.callback(
                lambda: storage.keep(self.opt, finished=self._job.run.ends_at(OptimizerHandle(self.opt).head))
            )
        self._cleanup.callback(self._stepped.shutdown)
        self.handle = OptimizerHandle(self.opt)
        self._job.check_base(dict(shared.named_parameters()))
        if saver is not None:
            self._cleanup.enter_context(saver.saving(self.handle.engine))
        if self._feed is not None:
            self._cleanup.callback(self._feed.close)

    def _note_round(self, report: RoundReport) -> None:
        if self._alarms is not None:
            self._alarms.note_round(report)

    @explained()
    def work(
        self, display: Display, on_epoch: Callable[[], None] = lambda: None, *, owns: bool = False
    ) -> None:
        """Until the run's end, and its last state is saved."""
        opt, saver = self.opt, self._saver
        alarms = self._alarms = None if saver is None else Alarms(self.handle, saver, owns=owns)
        standing = display.standing
        standing.epoch = opt.local_epoch
        standing.last_token = self._job.run.stop.tokens
        standing.tokens = self._job.run.tokens_at(self.handle.head)
        standing.waiting_for, standing.ranked = self.handle.waiting_for, self.handle.ranked
        standing.fragments = len(self.handle.method.exchanges)
        late = self.handle.method.pace.late_batches
        try:
            # Nobody computes a batch on the last epoch's weights, so no later round is called.
            while not self._job.run.ends_at(self.handle.head):
                if self._evaluator is not None:
                    self._evaluator.begin_if_due(self.handle.engine)
                if self._trainer is None:
                    self.handle.follow(FOLLOW_SECONDS)
                else:
                    # Leased samples that missed their round are computed again, since nobody else has them.
                    before, late = late, self.handle.method.pace.late_batches
                    again = late > before and self._feed is not None and self._followers is None
                    if self._feed is not None:
                        self._feed.start(self.handle, self._ranks * self._trainer.step_size)
                    with while_waiting(alarms.check) if alarms else nullcontext():
                        loss = self._trainer.step(self._stepped, again=again)
                    standing.note_batch(loss, late=self.handle.method.pace.late_batches > late)
                    self._show_data()
                if opt.local_epoch != standing.epoch:
                    if self._feed is not None:
                        self._feed.settle()
                    self._note_epoch(standing)
                    on_epoch()
                    display.epoch_ended()
                if saver is not None and alarms is not None:
                    saver.save_if_due()
                    alarms.check()
        finally:
            # It may have been stopped just after an update. One that failed has left the report before it.
            if opt.local_epoch != standing.epoch and not self.handle.torn:
                self._note_epoch(standing)
            standing.note_rank()
            standing.waiting_for = standing.ranked = lambda: None
        while saver is not None and not saver.is_saved:
            saver.save_soon()
            self.handle.serve_state()
            time.sleep(0 if saver.is_saved else FOLLOW_SECONDS)
        for _ in range(2 if self._evaluator else 0):  # An earlier epoch may be under way.
            self._finish_evaluation()

    @uninterrupted()
    def _note_epoch(self, standing: Standing) -> None:
        standing.note_epoch(self.opt.local_epoch, self.opt.last_round, self._peer_id)
        standing.tokens = self._job.run.tokens_at(self.handle.head)

    def _finish_evaluation(self) -> None:
        assert self._evaluator is not None
        self._evaluator.begin_if_due(self.handle.engine, at_end=True)
        while self._evaluator.is_busy:
            self.handle.serve_state()
            time.sleep(FOLLOW_SECONDS / 4)

    def stay(self) -> None:
        """Serve a finished run's state, whatever else the others commit, until it is rolled back."""
        if self._followers is not None:
            self._followers.stop()
        while self.handle.latest.generation == self.handle.head.generation:
            self.handle.raise_error()
            self.handle.serve_state()
            time.sleep(FOLLOW_SECONDS)
        self.handle.follow(0)
