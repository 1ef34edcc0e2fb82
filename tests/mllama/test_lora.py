"""Adapters over packed weights, against transformers' merged model."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from mllama_gguf import MllamaPipeline, convert_checkpoint
from support import adapters, files, logits, logits_of_each_step, relative_error, tiny


@pytest.fixture(scope="module")
def everywhere(tmp_path_factory):
    """An adapter on every linear layer, and the logits that it should give."""
    folder = tmp_path_factory.mktemp("lora")
    return folder, adapters.make(folder)


def test_it_equals_the_merged_model_and_unloads_exactly(load, tmp_path):
    want, pipe = adapters.make(tmp_path, tiny.Q4_K_M), load(tiny.Q4_K_M, kernels="torch")
    before, weights = logits(pipe), dict(pipe.model.named_parameters())
    pipe.load_lora_weights(tmp_path)
    assert relative_error(logits(pipe), want) < 2e-5 < 0.1 < relative_error(before, want)
    assert pipe.model.blk[0].attn_q.base_layer.weight is weights["blk.0.attn_q.weight"]
    assert not any(parameter.requires_grad for parameter in pipe.model.parameters())
    pipe.unload_lora_weights()
    assert torch.equal(logits(pipe), before)
    pipe.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"cross_attn.v_proj": 20, "fc1": 1}},
        {"target_modules": ["embed_tokens", "lm_head", "patch_embedding", "multi_modal_projector"]},
        {"target_modules": r".*language_model.*\.0\.self_attn\.q_proj"},  # The vision tower has such a layer too.
    ],
)
def test_pefts_settings(pipe, tmp_path, settings):
    want = adapters.make(tmp_path, scale=-0.7, **settings)
    pipe.load_lora_weights(tmp_path / "adapter_model.safetensors", scale=-0.7)
    assert relative_error(logits(pipe), want) < 2e-5


def test_rows_follow_the_files_order(load, everywhere, halves, tmp_path):
    plain = {}
    for name, rows in files.arrays(tiny.F16).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")) or (
            name[0] == "v" and name[-13:-7] in ("attn_q", "attn_k")
        ):
            plain[name] = rows.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(rows.shape)
    early = files.rewrite(tiny.F16, tmp_path / "plain.gguf", tensors=plain)
    converted = convert_checkpoint(early, tmp_path / "converted.gguf", layout="plain-rows")
    load(converted).save_pretrained(tmp_path / "saved")
    for pipe in (
        load(halves[0], projector=halves[1], kernels="torch"),
        load(converted, kernels="torch"),
        MllamaPipeline.from_pretrained(tmp_path / "saved", device="cpu", kernels="torch"),
    ):
        pipe.load_lora_weights(everywhere[0])
        assert relative_error(logits(pipe), everywhere[1]) < 2e-5

    unknown = dict.fromkeys(["mllama-gguf.cross_rows", "mllama-gguf.vision_rows"])
    with pytest.raises(ValueError, match="does not record the order"):
        load(files.rewrite(converted, tmp_path / "unknown.gguf", unknown)).load_lora_weights(everywhere[0])


def test_several_adapters_and_a_stale_cache(pipe, load, everywhere, tmp_path, hub):
    def answer(pipe):
        return logits_of_each_step(pipe, "Hello there", adapters.IMAGE)

    other, without = adapters.make(tmp_path / "b", scale=2, seed=1, target_modules=["v_proj"]), answer(pipe)
    hub.add("org/lora", {f"last/{path.name}": path for path in (tmp_path / "b").iterdir()})
    with warnings.catch_warnings(action="error", category=UserWarning):
        pipe.load_lora_weights(everywhere[0], "all")
        (fresh := load(kernels="torch")).load_lora_weights(everywhere[0])
        assert torch.equal(answer(pipe), answer(fresh))
        pipe.load_lora_weights("org/lora", "few", subfolder="last", scale=2)
    assert min(relative_error(logits(pipe), want) for want in (everywhere[1], other)) > 0.01
    pipe.set_adapters("few", 2)
    assert relative_error(logits(pipe), other) < 2e-5
    pipe.set_adapters(["all", "few"], [1, 0])
    assert relative_error(logits(pipe), everywhere[1]) < 2e-5
    pipe.set_adapters([])
    assert torch.equal(answer(pipe), without)


@pytest.mark.parametrize("kernels", ["torch", "auto"])
def test_listing_disabling_and_deleting(load, everywhere, tmp_path, kernels):
    def answer(pipe):
        return logits_of_each_step(pipe, "Hello there", adapters.IMAGE)

    other = adapters.make(tmp_path, scale=2, seed=1, target_modules=["v_proj"])
    pipe, fresh = load(kernels=kernels), load(kernels=kernels)
    without = answer(pipe)
    assert (pipe.get_active_adapters(), pipe.get_list_adapters()) == ([], {})
    for each in pipe, fresh:
        each.load_lora_weights(tmp_path, "few", scale=2)
    few = answer(fresh)
    fresh.load_lora_weights(everywhere[0], "all", scale=0.5)
    assert torch.equal(answer(pipe), few)

    pipe.disable_lora()
    assert torch.equal(answer(pipe), without)
    pipe.load_lora_weights(everywhere[0], "all", scale=0.5)
    assert torch.equal(answer(pipe), without)
    assert (pipe.get_active_adapters(), pipe.get_list_adapters()) == (["few", "all"], {"model": ["few", "all"]})
    pipe.enable_lora()
    assert torch.equal(answer(pipe), answer(fresh))
    assert not any(parameter.requires_grad for parameter in pipe.model.parameters())

    with pytest.raises(ValueError, match="No adapter is named 'none'"):
        pipe.delete_adapters(["all", "none"])
    pipe.delete_adapters("all")
    assert (pipe.get_active_adapters(), pipe.get_list_adapters()) == (["few"], {"model": ["few"]})
    assert torch.equal(answer(pipe), few)
    assert kernels == "auto" or relative_error(logits(pipe), other) < 2e-5
    pipe.delete_adapters(["few"])
    assert torch.equal(answer(pipe), without)
    assert pipe.get_list_adapters() == {}
    pipe.save_pretrained(tmp_path / "saved")

    fresh.set_adapters("all")
    fresh.delete_adapters("all")
    assert (fresh.get_active_adapters(), fresh.get_list_adapters()) == ([], {"model": ["few"]})
    assert torch.equal(answer(fresh), without)


def test_no_graph_break_before_during_or_after(load, tmp_path, dynamo, graphs):
    adapters.make(tmp_path, target_modules=["q_proj", "embed_tokens"])
    eager, whole, layers = load(), load(), load().compile(backend="eager")
    whole.model = torch.compile(whole.model, fullgraph=True)
    changes = [("reset",), ("load_lora_weights", tmp_path, "a"), ("set_adapters", "a", 0.3), ("disable_lora",)]
    changes += [("enable_lora",), ("unload_lora_weights",)]
    for change, *arguments in changes:
        for each in eager, whole, layers:
            getattr(each, change)(*arguments)
        want, *got = (logits_of_each_step(each, "Hi", None) for each in (eager, whole, layers))
        assert max(relative_error(each, want) for each in got) < 1e-5
    assert dynamo()


def test_under_a_device_map(load, tmp_path):
    want = adapters.make(tmp_path, target_modules=["q_proj", "fc1", "embed_tokens"])
    away = dict.fromkeys(["v", "blk.2", "token_embd"], "disk")
    pipe = load(device=None, device_map=away | {"": "cpu"}, kernels="torch")
    before = logits(pipe)
    pipe.load_lora_weights(tmp_path)
    assert relative_error(logits(pipe), want) < 2e-5
    pipe.save_lora_weights(tmp_path / "again")
    (whole := load(kernels="torch")).load_lora_weights(tmp_path / "again")
    assert relative_error(*(logits_of_each_step(each, "Hi", adapters.IMAGE) for each in (pipe, whole))) < 2e-5
    pipe.unload_lora_weights()
    assert torch.equal(logits(pipe), before)


def test_in_bfloat16_and_without_the_tower(load, everywhere, halves):
    pipe = load(dtype=torch.bfloat16)
    pipe.load_lora_weights(everywhere[0])
    assert relative_error(logits(pipe), everywhere[1]) < 0.05
    with pytest.warns(UserWarning, match="no vision tower"):
        load(halves[0]).load_lora_weights(everywhere[0])


def test_what_does_not_fit_changes_nothing(pipe, everywhere, tmp_path):
    before, config = logits(pipe), json.loads((everywhere[0] / "adapter_config.json").read_bytes())
    stored = load_file(everywhere[0] / "adapter_model.safetensors")
    name = next(name for name in stored if "language_model.layers.4" in name and "lora_B" in name)
    later = {key.replace("layers.4", "layers.9"): value.clone() for key, value in stored.items() if "layers.4" in key}
    for keys, tensors, message in [
        ({"base_model_name_or_path": "org/big"}, later, "another model: this one has no layers.9.*on org/big"),
        ({}, {name: torch.ones(7, 4)}, r"another model: its layers.4.* has the shape \(7, "),
        ({}, {name: torch.ones(7, 3)}, "are not a pair"),
        ({}, {name: stored[name] * torch.nan}, "holds a NaN"),
        ({}, {"unet.mid.lora_A.weight": torch.ones(1, 2), "unet.mid.lora_B.weight": torch.ones(2, 1)}, "no unet.mid"),
        (
            {},
            {"base_model.model.model.language_model.norm.weight": torch.ones(64)},
            "also changes norm.*convert --lora",
        ),
        ({"use_dora": True}, {}, "uses use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "uses init_lora_weights=pissa"),
        ({}, {"base_model.model.lm_head.base_layer.weight": torch.ones(len(before[0, 0]), 64)}, "also changes lm_head"),
        ({"peft_type": "IA3"}, {}, "only LoRA"),
        ({"lora_alpha": "many"}, {}, "lora_alpha"),
    ]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | keys))
        save_file(stored | tensors, tmp_path / "adapter_model.safetensors")
        with pytest.raises(ValueError, match=message):
            pipe.load_lora_weights(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="pickled"):
        pipe.load_lora_weights(tmp_path)
    with pytest.raises(ValueError, match="No adapter is named 'a'"):
        pipe.set_adapters("a")
    with pytest.raises(ValueError, match="finite"):
        pipe.load_lora_weights(everywhere[0], scale=torch.nan)
    assert torch.equal(logits(pipe), before)
