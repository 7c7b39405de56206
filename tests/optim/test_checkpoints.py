"""Checkpoint files: resuming from them, and everything that can be wrong with one."""

import multiprocessing
import os
import resource
import signal
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

from collabopt import ConfigError, StateError
from collabopt.optim.state import checkpoint_file
from collabopt.optim.state.tree import digest_tree
from tests.optim.checkpoint_cases import CASES, FIXED, FIXTURES, SAVED_AT, join, train
from tests.optim.kinds import every_kind
from tests.support.reference import assert_identical, feed, make_model
from tests.support.swarms import eventually, together


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def everything(opt):
    return digest_tree([opt.state_dict(), opt.model.state_dict()]), opt.state_version


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_resuming_from_any_step_is_bit_exact(swarm, tmp_path, case, dtype):
    first, steps = join(swarm, case, 0, dtype), range(5, 12)
    for step in range(16):
        if step in steps:
            first.save_checkpoint(tmp_path / str(step))
        train(first, step, step + 1)
    unsaved = train(join(swarm, case, 0, dtype, run_id=swarm.run_id), 0, 16)
    assert_identical(first.model, unsaved.model)
    resumed = join(swarm, case, 1, dtype)
    for step in steps:
        resumed.load_checkpoint(tmp_path / str(step))
        train(resumed, step, 16)
        assert_identical(first.model, resumed.model)
        for key in ("epoch", "samples", "digest"):
            assert first.state_dict()[key] == resumed.state_dict()[key]


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("case", FIXED)
def test_format_1_opens(swarm, case, suffix):
    """These files are never written again: every release must resume from them."""
    file, opt = FIXTURES / "format-1" / f"{case}.{suffix}", join(swarm, case, seed=1)
    saved = torch.load(file.with_suffix(".pt"), weights_only=True)
    opt.load_state_dict(saved) if suffix == "pt" else opt.load_checkpoint(file)
    assert (opt.local_epoch, opt.state_dict()["commit"]) == (saved["epoch"], saved["commit"])
    for part in ("frozen", "weights", "buffers"):
        assert_identical(opt.state_dict()["run"][part], saved["run"][part])
    assert_identical(opt.state_dict()["memory"], saved["memory"])
    # Only close, since the files come from another machine.
    ours, theirs = train(opt, SAVED_AT, 20), train(join(swarm, case), 0, 20)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-3)
    assert [group["lr"] for group in ours.param_groups] == [group["lr"] for group in theirs.param_groups]


@every_kind
def test_one_restored_peer_takes_fresh_ones_on_from_epoch_20(swarm, path, options):
    def start(seed, **more):
        return swarm.join(
            make_model(seed), scheduler=lambda o: lr_scheduler.StepLR(o, 5, 0.5), **options, **more
        )

    def step_all(peers, steps):
        together(
            lambda i: [feed(peers[i].model, peers[i], 50 * i + n, 8) for n in range(steps)], range(len(peers))
        )

    step_all(old := [start(seed, min_peers=2) for seed in range(2)], 20)
    old[1].save_checkpoint(path)
    for opt in old:
        opt.shutdown()

    step_all([early := start(2)], 3)
    (restored := start(3)).load_checkpoint(path)
    peers = [early, restored, start(4, min_peers=3)]
    for opt in peers:
        engine = getattr(opt, "opt", opt)._engine
        eventually(lambda engine=engine: engine.shared.head.epoch == 20 and engine.shared.arrived)
        if opt.local_epoch != 20:
            feed(opt.model, opt, 0, 8)  # computed on its old weights, and so dropped
        assert (opt.local_epoch, opt.param_groups[0]["lr"]) == (20, 0.01 / 16)
        assert_identical(opt.model, old[1].model)
    step_all(peers, 5)
    assert {(opt.local_epoch, opt.param_groups[0]["lr"]) for opt in peers} == {(25, 0.01 / 32)}
    assert_identical(*(opt.model for opt in peers))


@every_kind
def test_loading_its_own_state_in_a_running_swarm_splits_nothing(swarm, caplog, options):
    busy, other = (swarm.join(make_model(seed), **options) for seed in range(2))
    saved = other.state_dict()
    feed(busy.model, busy, 0, 8)
    other.load_state_dict(saved)
    eventually(lambda: getattr(other, "opt", other)._engine.shared.head.epoch == 1)
    assert other.load_state_from_peers()
    assert_identical(busy.model, other.model)
    assert "split" not in caplog.text


def test_any_safetensors_reader_finds_the_weights(swarm, path):
    opt = train(join(swarm, "collaborative"), 0, 6)
    opt.save_checkpoint(path)
    tensors = safetensors.torch.load_file(path)
    parts = ("run/weights/", "run/frozen/", "run/buffers/")
    found = {name.split("/", 2)[2]: tensor for name, tensor in tensors.items() if name.startswith(parts)}
    assert_identical(found, dict(opt.model.state_dict()))


def test_no_changed_byte_and_no_cut_gets_through(path):
    state = {"a": [torch.arange(3.0), torch.ones(2, dtype=torch.bfloat16)], "b": {1: (0.5, None), "c": "d"}}
    checkpoint_file.write(state, path)
    whole = path.read_bytes()
    assert digest_tree(checkpoint_file.read(path)) == digest_tree(state)
    flips = [
        whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in (1, 16)
    ]
    for damaged in [*flips, *(whole[:i] for i in range(len(whole))), whole + b"\n"]:
        path.write_bytes(damaged)
        with pytest.raises(StateError, match=r"damaged|newer format"):
            checkpoint_file.read(path)


def rewritten(path, **metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = {**file.metadata(), **{f"collabopt.{key}": value for key, value in metadata.items()}}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


WRONG_FILES = {
    "is damaged: its content": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "it is empty": lambda path: path.write_bytes(b""),
    "newer format 2.*Upgrade": lambda path: rewritten(path, format="2"),
    "If torch.save made it": lambda path: torch.save({}, path),
    "not from save_checkpoint": lambda path: safetensors.torch.save_file(make_model().state_dict(), path),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "There is no checkpoint": lambda path: path.unlink(),
    "is not a file": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("case", ["collaborative", "diloco", "ddp"])
def test_a_wrong_file_is_named_with_its_fault_and_changes_nothing(swarm, tmp_path, case):
    opt = train(join(swarm, case), 0, 6)
    paths = [tmp_path / str(number) for number in range(len(WRONG_FILES))]
    for path in paths:
        opt.save_checkpoint(path)
    before = everything(train(opt, 6, 11))
    for path, (complaint, spoil) in zip(paths, WRONG_FILES.items(), strict=True):
        spoil(path)
        with pytest.raises(StateError, match=complaint) as caught:
            opt.load_checkpoint(path)
        assert str(path) in str(caught.value)
        assert isinstance(caught.value, FileNotFoundError) == (not path.exists())
    assert everything(opt) == before


def adam(kind=torch.optim.AdamW, **options):
    return lambda model: kind(
        [{"params": model[:2].parameters()}, {"params": model[3].parameters()}], **options
    )


@pytest.mark.parametrize(
    ("saver", "case", "changes", "complaint"),
    [
        ("diloco", "collaborative", {}, "method is CollaborativeOptimizer here and DiLoCo in"),
        ("collaborative", "diloco", {}, "method is DiLoCo here and CollaborativeOptimizer in"),
        ("collaborative", "ddp", {"dtype": torch.float64}, "float64 here and float32"),
        ("collaborative", "ddp", {"optimizer": adam(torch.optim.SGD)}, "optimizer is SGD here and AdamW in"),
        ("collaborative", "ddp", {"optimizer": adam(amsgrad=True)}, "amsgrad.* is True here and False in"),
        ("collaborative", "ddp", {"scheduler": lr_scheduler.LinearLR}, "LinearLR here and MultiStepLR in"),
        (
            "diloco",
            "diloco",
            {"outer_optimizer": torch.optim.Adam},
            "outer_optimizer is Adam here and SGD in",
        ),
        ("diloco", "diloco", {"fragments": 3}, "3 fragments"),
    ],
)
def test_a_checkpoint_of_another_setup_is_refused_and_changes_nothing(swarm, saver, case, changes, complaint):
    opt = join(swarm, case, **changes)
    before = everything(opt)
    with pytest.raises(StateError, match=f"{saver}.safetensors: .*{complaint}"):
        opt.load_checkpoint(FIXTURES / "format-1" / f"{saver}.safetensors")
    assert everything(opt) == before


@pytest.mark.parametrize("saver", ["collaborative", "overlap"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_run_may_resume_with_another_target_codec_and_overlap(swarm, saver, overlap):
    opt = join(swarm, "collaborative", target_batch_size=8, codec="none", overlap=overlap, max_grad_norm=1)
    opt.load_checkpoint(FIXTURES / "format-1" / f"{saver}.safetensors")
    epoch = opt.local_epoch
    assert train(opt, 0, 5).local_epoch >= epoch + 4 > 4


def die_while_saving(path):
    """The kernel kills a process that writes past this limit."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    checkpoint_file.write({"weights": torch.zeros(1 << 20)}, path)


def test_a_kill_in_mid_save_keeps_the_last_one_and_the_next_save_tidies_up(swarm, path):
    opt = train(join(swarm, "collaborative"), 0, 3)
    opt.save_checkpoint(path)
    good = path.read_bytes()
    saver = multiprocessing.get_context("forkserver").Process(target=die_while_saving, args=[path])
    saver.start()
    saver.join()
    assert saver.exitcode == -signal.SIGXFSZ
    assert path.read_bytes() == good and len(list(path.parent.iterdir())) == 2
    opt.save_checkpoint(path)
    assert list(path.parent.iterdir()) == [path]


def save_past_the_limit(path):
    """Python ignores the kernel's signal, so the write fails, as on a disk that fills meanwhile."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    with pytest.raises(StateError, match=r"could not be written: File too large\. Whatever"):
        checkpoint_file.write({"weights": torch.zeros(1 << 20)}, path)


def test_a_write_that_fails_in_mid_save_is_named_in_the_systems_words(path):
    saver = multiprocessing.get_context("forkserver").Process(target=save_past_the_limit, args=[path])
    saver.start()
    saver.join()
    assert saver.exitcode == 0 and not list(path.parent.iterdir())


def test_a_save_that_fails_keeps_the_last_one(swarm, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    opt = join(swarm, "collaborative")
    opt.save_checkpoint(path)
    good = path.read_bytes()
    train(opt, 0, 3)
    with monkeypatch.context() as disk, pytest.raises(StateError, match=r"No space left.*unchanged"):
        disk.setattr(os, "fsync", full)
        opt.save_checkpoint(path)
    with pytest.raises(StateError, match="is not a file"):
        opt.save_checkpoint(path.parent)
    with pytest.raises(StateError, match="could not be written: Not a directory"):
        opt.save_checkpoint(path / "below")
    for wrong in ("", None, 3):
        with pytest.raises(ConfigError, match="give a file's name"):
            opt.save_checkpoint(wrong)
    opt.register_state_dict_post_hook(lambda _, state: {**state, "loader": Path()})
    with pytest.raises(StateError, match="holds a PosixPath"):
        opt.save_checkpoint(path)
    assert path.read_bytes() == good and list(path.parent.iterdir()) == [path]


def test_a_save_makes_folders_follows_links_keeps_modes_and_may_race(swarm, tmp_path):
    opt, path, link = join(swarm, "diloco"), tmp_path / "new" / "стихи 1", tmp_path / "latest"
    opt.save_checkpoint(str(path))
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    train(opt, 0, 4).shutdown()
    together(opt.save_checkpoint, [link] * 8)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert checkpoint_file.read(path)["epoch"] == 1 and list(path.parent.iterdir()) == [path]


def test_another_runs_file_seeds_a_fresh_run_but_overrules_no_live_one(swarm, path, caplog):
    stranger = swarm.join(make_model(2), run_id=f"{swarm.run_id}-other", target_batch_size=64)
    feed(stranger.model, stranger, 0, 64)
    stranger.save_checkpoint(path)
    founder = swarm.join(make_model(0), target_batch_size=1)
    for step in range(3):
        feed(founder.model, founder, step, 8)
    newcomer = swarm.join(make_model(1), target_batch_size=1)
    before = everything(newcomer)
    newcomer.load_checkpoint(path)
    assert f"saved in run {stranger.run_id!r}, and is not loaded" in caplog.text
    assert everything(newcomer) == before
    feed(founder.model, founder, 3, 8)
    assert founder.local_epoch == 4

    fresh, other = (
        swarm.join(make_model(0), run_id=f"{swarm.run_id}-new", target_batch_size=1) for _ in range(2)
    )
    other.load_checkpoint(path)
    assert fresh.load_state_from_peers()
    assert_identical(fresh.model, stranger.model)
