"""A volunteer's machine: cards that cannot work, too little memory, ranks that die, and the image."""

import resource
import signal
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import yaml

from collabopt import ConfigError, DDPOptimizer, NodeError, Peer
from collabopt.app.runs import Job, parse_run_file
from collabopt.app.volunteer import memory, ranks
from collabopt.app.volunteer.devices import choose_devices, missing_kernels
from collabopt.app.volunteer.trainer import Assignment, Trainer
from collabopt.cli.doctor_machine import check_devices
from collabopt.node import gradients
from tests.codecs.codec_cases import needs_cuda
from tests.devices.stand_in import StandIn
from tests.support.commands import CHECKOUT
from tests.support.swarms import eventually

RUN = b"""
version: 1
name: poems
task: byte-lm
model: {width: 16, layers: 1, heads: 2}
data: {context: 16}
method: {name: collaborative, target_batch_size: 8}
optimizer: {name: adamw}
"""


def assignment(folder, device, run_file=RUN, **options):
    options = {"data": None, "max_download": 1, "threads": 1, "batch_size": None, **options}
    return Assignment(run_file=run_file, seat=folder, device=str(device), **options)


def trainer_for(assignment):
    with torch.random.fork_rng(devices=[]):
        return Trainer(Job(parse_run_file(assignment.run_file, "run.yaml")), assignment)


def install_cards(monkeypatch, capabilities, built):
    card = SimpleNamespace(name="Card", total_memory=1 << 33)
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "get_device_capability": capabilities.__getitem__,
        "get_device_properties": lambda index: card,
        "get_device_name": lambda index: card.name,
        "get_arch_list": built.split,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("capability", "built", "works"),
    [
        ((6, 1), "sm_75 sm_80 sm_90 sm_120 compute_120", False),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90", True),
        ((7, 0), "sm_75 sm_80", False),
        ((12, 0), "sm_50 sm_80 sm_90 sm_90a", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((12, 1), "sm_100 sm_120", True),
        ((11, 0), "gfx90a gfx1100", True),
    ],
)
def test_a_card_needs_kernels_of_its_generation_or_older_ptx(monkeypatch, capability, built, works):
    install_cards(monkeypatch, [capability], built)
    assert (missing_kernels(0) is None) == works


def test_a_card_without_kernels_is_skipped_and_the_doctor_says_why(monkeypatch, caplog):
    install_cards(monkeypatch, [(6, 1), (8, 6)], "sm_75 sm_86")
    assert choose_devices(None, None) == [torch.device("cuda:1")]
    reason = "cuda:0 (Card) has compute capability 6.1, and this torch has kernels for 7.5, 8.6"
    assert reason in caplog.text
    with pytest.raises(ConfigError, match=r"the choices here are auto, cpu, cuda, cuda:1\."):
        choose_devices("cuda:0", None)
    finding = check_devices()
    assert (finding.status, finding.values["accelerators"]) == ("warning", ["cuda:1 Card (8 GiB)"])
    assert reason in finding.detail

    install_cards(monkeypatch, [(6, 1)], "sm_75")
    assert choose_devices(None, None) == [torch.device("cpu")]


def test_a_volunteer_on_the_second_card_leaves_the_first_alone(tmp_path):
    with StandIn() as hardware, Peer() as peer:
        [device] = choose_devices("cuda:1", None)
        trainer = trainer_for(assignment(tmp_path, device))
        kind, options = Job(parse_run_file(RUN, "run.yaml")).method()
        with kind(trainer.model, trainer.optimizer, peer=peer, run_id="poems", **options) as opt:
            while opt.local_epoch < 2:
                trainer.step(opt)
        assert hardware.contexts == {1}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how much memory is free")
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_model_whose_rounds_cannot_fit_is_refused_with_the_need(tmp_path, monkeypatch, batch_size):
    def limit(kind):
        return psutil.Process().memory_info().vms + 750_000_000, resource.RLIM_INFINITY

    monkeypatch.setattr(resource, "getrlimit", limit)
    monkeypatch.setattr(Job, "build_model", lambda *_: torch.nn.ParameterList([torch.empty(51_000_000)]))
    with pytest.raises(ConfigError, match=r"need 1\.2 GB of this machine's memory, and 7\d\d\.\d MB is free"):
        trainer_for(assignment(tmp_path, "cpu", batch_size=batch_size))


def test_so_is_one_that_cannot_fit_its_card(tmp_path):
    with StandIn() as hardware:
        hardware.free_bytes = 50_000
        with pytest.raises(ConfigError, match=r"kB of the memory of cuda:1, and 50\.0 kB is free"):
            trainer_for(assignment(tmp_path, hardware.device))


def test_fitting_the_batch_does_not_count_the_gradients_twice(tmp_path):
    with StandIn() as hardware, mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        trainer = trainer_for(assignment(tmp_path, hardware.device))
    [ballast] = [call.args[0] for call in empty.mock_calls if call.kwargs.get("dtype") == torch.uint8]
    assert ballast == trainer.need.device - sum(p.nbytes for p in trainer.model.parameters())


def test_a_crowded_card_leaves_the_optimizer_to_the_host(tmp_path):
    with StandIn() as hardware, Peer() as peer:
        hardware.free_bytes = 100_000
        trainer = trainer_for(assignment(tmp_path, hardware.device))
        kind, options = Job(parse_run_file(RUN, "run.yaml")).method()
        options |= trainer.options
        with kind(trainer.model, trainer.optimizer, peer=peer, run_id="poems", **options) as opt:
            while opt.local_epoch < 2:
                trainer.step(opt)
        assert {state["exp_avg"].device.type for state in trainer.optimizer.state.values()} == {"cpu"}


def test_memory_that_runs_out_in_a_round_gives_no_traceback():
    with pytest.raises(ConfigError, match="The memory ran out"), memory.explained():
        torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("dies", [False, True], ids=["stopped", "a rank dies"])
def test_nccl_is_aborted_before_anything_waits_for_a_rank_that_has_gone(tmp_path, monkeypatch, dies):
    (rank := tmp_path / "rank").write_text("#!/bin/sh\necho ready\nexec cat >/dev/null\n")
    rank.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(rank))
    monkeypatch.setattr(ranks, "dist", group := mock.Mock())
    monkeypatch.setattr(ranks, "nccl_aborter", lambda *_: lambda: group.abort(alive=child.poll() is None))
    with mock.patch.dict("os.environ") as env, ExitStack() as cleanup:
        followers = ranks.Followers([assignment(tmp_path, "cuda:1", rank=1, ranks=2)], cleanup)
        [child] = followers._children
        followers.meet(assignment(tmp_path, "cuda:0", ranks=2))
        assert env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0", "or the watchdog would end the leader"
        followers.guard(local := torch.optim.SGD([torch.ones(1)]))
        local.step()
        if dies:
            child.kill()
            eventually(lambda: group.abort.called)
            with pytest.raises(NodeError, match="A rank has died"):
                local.step()
    begun, *ended = group.method_calls
    assert begun.args[0] == "cpu:gloo,cuda:nccl"
    assert ended == [mock.call.abort(alive=not dies), mock.call.destroy_process_group()]


@contextmanager
def node_on_one_card(folder, run_file):
    # NCCL lets ranks share a card only if it takes them for different hosts.
    with (
        mock.patch.dict("os.environ", NCCL_HOSTID="follower", NCCL_IB_DISABLE="1") as env,
        ExitStack() as cleanup,
    ):
        own, other = (assignment(folder, "cuda:0", run_file, batch_size=2, rank=n, ranks=2) for n in range(2))
        followers = ranks.Followers([other], cleanup)
        env["NCCL_HOSTID"], trainer = "leader", trainer_for(own)
        followers.meet(own)
        kind, options = Job(parse_run_file(run_file, "run.yaml")).method()
        options |= {"inner": kind, "peer": cleanup.enter_context(Peer()), "run_id": "poems"}
        opt = cleanup.enter_context(DDPOptimizer(trainer.model, trainer.optimizer, **options))
        yield followers, trainer, opt


@pytest.mark.gpu
@needs_cuda
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("ending", ["stopped", "a rank dies", "a rank dies inside NCCL"])
def test_a_node_on_nccl_ends_promptly(tmp_path, ending):
    with node_on_one_card(tmp_path, RUN) as (followers, trainer, opt):
        [child] = followers._children
        while opt.local_epoch < 2:
            trainer.step(opt)
        if ending == "a rank dies inside NCCL":
            child.send_signal(signal.SIGSTOP)
            dist.all_reduce(torch.ones(1, device="cuda"))
        if ending != "stopped":
            child.kill()
            torch.cuda.synchronize()
            with pytest.raises(NodeError):
                trainer.step(opt)
    assert not dist.is_initialized()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.timeout(120, method="thread")
def test_a_local_step_does_not_take_half_a_sum(tmp_path):
    run_file = RUN.replace(b"collaborative, target_batch_size: 8", b"diloco, sync_every: 100")
    with node_on_one_card(tmp_path, run_file) as (followers, trainer, opt):
        followers.guard(trainer.optimizer)
        trainer.step(opt)
        [child], before = followers._children, [p.detach().clone() for p in trainer.model.parameters()]

        def die_inside(*arguments, **options):
            """Its rank has been stopped since the meeting, and so never joins this sum."""
            work = all_reduce(*arguments, **options)
            child.kill()
            return work

        def stop_first(*arguments):
            child.send_signal(signal.SIGSTOP)
            with mock.patch.object(dist, "all_reduce", die_inside):
                add_up(*arguments)

        all_reduce, add_up = dist.all_reduce, gradients._sum
        with mock.patch.object(gradients, "_sum", stop_first), pytest.raises(NodeError):
            trainer.step(opt)
        assert all(map(torch.equal, before, trainer.model.parameters()))


@pytest.mark.gpu
@needs_cuda
def test_the_batch_fits_a_card_and_shrinks_when_the_card_fills(tmp_path, caplog):
    run_file = RUN.replace(b"width: 16", b"width: 512").replace(b"context: 16", b"context: 1024")
    run_file = run_file.replace(b"target_batch_size: 8", b"target_batch_size: 65536")
    job, whole = Job(parse_run_file(run_file, "run.yaml")), torch.cuda.mem_get_info()[1]
    with ExitStack() as cleanup:
        cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(2e9 / whole)
        trainer = trainer_for(assignment(tmp_path, "cuda:0", run_file))
        assert 4 <= (fitted := trainer.batch_size) < job.run.largest_batch
        kind, options = job.method()
        options |= {"peer": cleanup.enter_context(Peer()), "run_id": "poems"}
        opt = cleanup.enter_context(kind(trainer.model, trainer.optimizer, **options))
        first = trainer.step(opt)
        assert trainer.batch_size == fitted
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.8e9 / whole)
        assert trainer.step(opt) == pytest.approx(first, rel=0.05)
    assert trainer.batch_size < fitted and "cuda:0 is out of memory" in caplog.text


def test_the_cuda_image_has_a_compiler_and_the_service_the_hubs_token():
    last_stage = (CHECKOUT / "Dockerfile").read_text().rpartition("FROM ")[2]
    assert "gcc libc6-dev" in last_stage
    services = yaml.safe_load((CHECKOUT / "deploy/compose.yaml").read_text())["services"]
    assert "COLLABOPT_HF_TOKEN" in services["join"]["environment"]


def test_the_tasks_extra_asks_for_a_peft_that_bears_an_old_torchao():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "peft>=0.22" in extras["tasks"]
