"""Models and data sets through the real hub client, from a mock of the hub on loopback."""

import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_model

from collabopt import ConfigError, NetworkError
from collabopt._util import phases
from collabopt.tasks import pretrained
from collabopt.tasks.data import hub as hub_module
from tests.support.hub import FROM_HUB, MODEL, RECORDS, edit, publish
from tests.support.jobs import COMMIT, TEXT, job_for, same_data, state_of, train_alone


def tuning(lora=None, data=FROM_HUB, **options):
    model = {"name": "someone/tiny", "lora": lora}
    return job_for("causal-lm", model=model, data=data, optimizer={"lr": 0.01}, **options)


@pytest.mark.parametrize(("layout", "lora"), [("whole", None), ("shards", {"rank": 4})])
def test_a_tuned_model_exports_to_what_transformers_loads(hub, published, tmp_path, layout, lora):
    publish(hub, published / layout)
    job = tuning(lora)
    model = job.build_model()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert {"lora_" in name for name in trained} == {bool(lora)}
    reference = transformers.AutoModelForCausalLM.from_pretrained(published / "whole")
    before = job.held_out_loss(model)
    assert before == pytest.approx(job.held_out_loss(reference)) and model.training
    tokens = next(job.batches("a", 0, 4))["tokens"]
    assert job.loss(reference, {"tokens": tokens}).item() == pytest.approx(
        reference(tokens, labels=tokens).loss.item()
    )

    train_alone(job, model, 30, 8)
    after = job.held_out_loss(model)
    assert after < before - 0.1
    job.export(state_of(model), tmp_path / "out")
    job.export(state_of(model), tmp_path / "out.safetensors")
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    load_model(reference, tmp_path / "out.safetensors")
    assert [job.held_out_loss(loaded), job.held_out_loss(reference)] == pytest.approx([after] * 2, abs=1e-4)


def test_every_peer_builds_the_same_adapters(hub):
    one, other = (tuning(True).build_model().state_dict() for _ in range(2))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_hub_data_set_is_announced_fetched_by_commit_and_then_works_offline(hub, tmp_path, monkeypatch):
    assert "Downloads: data/train.jsonl from someone/poems on the hub (" in tuning().describe().lines()[-1]
    assert not hub.fetched
    (tmp_path / "own.jsonl").write_bytes(RECORDS)
    own = tuning(own=tmp_path / "own.jsonl")
    assert same_data(tuning(), own)
    assert all(COMMIT in path for command, path, _ in hub.requests if command == "GET")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert all(file.cached for file in tuning().describe().downloads)
    assert same_data(tuning(), own) and not hub.requests
    with pytest.raises(NetworkError, match=r"Cannot reach .* other\.txt of someone/poems is not cached"):
        tuning(data=FROM_HUB | {"files": "other.txt"}).describe()


def test_a_long_document_is_tokenized_as_if_whole(hub, tmp_path, monkeypatch):
    (tmp_path / "own.txt").write_text(TEXT)
    whole = tuning(own=tmp_path / "own.txt")
    whole.load_data()
    monkeypatch.setattr(pretrained, "_PIECE", 100)
    assert same_data(tuning(own=tmp_path / "own.txt"), whole)


def test_a_local_folder_of_the_same_name_is_never_read(hub, published, tmp_path, monkeypatch):
    shutil.copytree(published / "whole", tmp_path / "someone/tiny")
    (tmp_path / "someone/poems/data").mkdir(parents=True)
    (tmp_path / "someone/poems/data/train.jsonl").write_bytes(RECORDS)
    monkeypatch.chdir(tmp_path)
    hub.pages.clear()
    with pytest.raises(ConfigError, match=r"The hub has no config\.json in model someone/tiny"):
        tuning().build_model()
    with pytest.raises(ConfigError, match=r"The hub has no data/train\.jsonl"):
        job_for(data=FROM_HUB).load_data()


def test_the_volunteers_login_and_private_cache_are_out_of_reach(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-login")
    tuning().load_data()
    assert {token for _, _, token in hub.requests} == {None}
    hub.pages[MODEL + "config.json"] = 401
    monkeypatch.setenv(hub_module.TOKEN_VARIABLE, "made-up-for-this-run")
    with pytest.raises(ConfigError, match="private or gated"):
        tuning().build_model()
    assert hub.requests[-1][2] == "Bearer made-up-for-this-run"


def test_nothing_is_fetched_over_the_limit(hub):
    with pytest.raises(ConfigError, match="raise --max-download"):
        tuning(max_download=10_000).build_model()
    assert not hub.fetched


def test_pickled_weights_are_never_fetched(hub):
    hub.pages[MODEL + "pytorch_model.bin"] = hub.pages.pop(MODEL + "model.safetensors")
    with pytest.raises(ConfigError, match="Only safetensors"):
        tuning().build_model()
    assert not hub.fetched


def test_a_repository_cannot_bring_code_or_point_elsewhere(hub, tmp_path):
    hub.pages[MODEL + "planted.py"] = b"raise SystemExit('ran')"
    hub.pages[MODEL + "adapter_config.json"] = b'{"base_model_name_or_path": "planted/base"}'
    code = {"auto_map": {"AutoModelForCausalLM": "planted.Model", "AutoTokenizer": ["planted.Model", None]}}
    kernels = dict.fromkeys(["_attn_implementation_internal", "attn_implementation"], "planted/kernel")
    edit(hub, "config.json", **code, **kernels, transformers_weights="planted.safetensors")
    edit(hub, "tokenizer_config.json", **code, tokenizer_file=str(tmp_path / "planted.json"))
    job = tuning()
    model = job.build_model()
    assert type(model) is transformers.GPT2LMHeadModel and job.held_out_loss(model) > 0
    assert not [path for _, path, _ in hub.requests if "planted" in path or "adapter" in path]
    job.export(state_of(model), tmp_path / "out")
    assert not [path for path in (tmp_path / "out").iterdir() if b"planted" in path.read_bytes()]


@pytest.mark.parametrize("from_scratch", [False, True])
def test_no_kernels_from_the_hub_take_the_place_of_torchs(hub, from_scratch):
    model = {"name": "someone/tiny", "from_scratch": from_scratch}
    assert not job_for("causal-lm", model=model, data=FROM_HUB).build_model().eval().train().use_kernels


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "planted"}, "own code is never run"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"quantization_config": {}}, "is quantized"),
        ({"vision_config": {"model_type": "vit"}}, "holds another model"),
        ({"n_layer": 3}, "not a whole language model"),
        ({"n_layer": 10**6}, "too large"),
        ({"n_embd": 1 << 16}, "far larger model than its weights"),
        ({"n_positions": 4}, "takes at most 4 tokens"),
        ({"n_embd": 8}, "cannot be loaded"),
    ],
    ids=str,
)
def test_an_unfit_configuration_is_refused(hub, changes, message):
    edit(hub, "config.json", **changes)
    with pytest.raises(ConfigError, match=message):
        tuning().build_model()


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors", "pytorch_model.bin"])
def test_an_index_can_only_name_safetensors_beside_it(hub, published, shard):
    publish(hub, published / "shards")
    edit(hub, "model.safetensors.index.json", weight_map={"transformer.wte.weight": shard})
    with pytest.raises(ConfigError, match="safetensors files beside it"):
        tuning().build_model()


def test_a_wrong_lora_target_gets_the_layers_that_exist(hub):
    with pytest.raises(ConfigError, match="names q_proj, and the model's layers are c_attn, c_fc, c_proj"):
        tuning({"targets": "q_proj"}).build_model()


def test_lora_works_beside_the_old_torchao_that_colab_has(hub, tmp_path, monkeypatch):
    from peft.import_utils import is_torchao_available

    (tmp_path / "torchao.py").touch()
    (tmp_path / "torchao-0.10.0.dist-info").mkdir()
    (tmp_path / "torchao-0.10.0.dist-info/METADATA").write_text("Name: torchao\nVersion: 0.10.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    is_torchao_available.cache_clear()
    model = tuning({"rank": 4}).build_model()
    assert is_torchao_available.cache_info().misses == 1
    assert any("lora_" in name for name, _ in model.named_parameters())


def test_from_scratch_takes_the_form_and_none_of_the_weights(hub, published):
    del hub.pages[MODEL + "model.safetensors"]
    model = {"name": "someone/tiny", "from_scratch": True}
    one, same, other = (
        job_for("causal-lm", model=model, data=FROM_HUB, seed=n).build_model() for n in (1, 1, 2)
    )
    torch.testing.assert_close(one.state_dict(), same.state_dict(), rtol=0, atol=0)
    assert type(one) is transformers.GPT2LMHeadModel and one.lm_head.weight is one.transformer.wte.weight
    assert not torch.equal(one.lm_head.weight, other.lm_head.weight)
    edit(hub, "config.json", n_embd=1 << 16)
    shutil.rmtree(constants.HF_HUB_CACHE)
    with pytest.raises(ConfigError, match="from_scratch takes up to"):
        job_for("causal-lm", model=model, data=FROM_HUB).build_model()


def test_a_download_reports_its_bytes_and_the_tokenizer_its_tokens(hub, monkeypatch):
    class Noting(list):
        def remove(self, phase):
            ended[phase.title] = phase
            super().remove(phase)

    ended = {}
    monkeypatch.setattr(phases, "_under_way", Noting())
    (job := tuning()).data.check()
    download, reading = ended["Downloading data/train.jsonl"], ended["Reading the data"]
    assert download.fetched() == download.size == len(RECORDS)
    assert reading.unit == "tokens" and reading.done > len(job.data.whole.training) > 0
