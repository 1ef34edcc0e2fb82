"""Adapters' folders as trainers really leave them."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from mllama_gguf import convert_checkpoint
from support import adapters, logits, relative_error, tiny

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize("name", ["non_lora_state_dict.bin", "non_lora_trainables.bin", "projector.safetensors"])
def test_other_trained_weights_are_named(pipe, tmp_path, recwarn, name):
    adapters.make(tmp_path)
    for each in name, "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "adapter_model.bin":
        (tmp_path / each).touch()
    recwarn.clear()
    pipe.load_lora_weights(tmp_path)
    assert [f"also holds {name}, which is not loaded" in str(each.message) for each in recwarn] == [True]


def test_weights_that_were_trained_with_it_are_left_out_only_on_request(pipe, tmp_path):
    want = adapters.make(tmp_path, target_modules=["q_proj"])
    torch.save({}, tmp_path / "non_lora_state_dict.bin")
    with warnings.catch_warnings(record=True, action="default") as seen:
        pipe.load_lora_weights(tmp_path)
        pipe.unload_lora_weights()
        torch.save({"multi_modal_projector.weight": torch.ones(64, 64)}, tmp_path / "non_lora_state_dict.bin")
        with pytest.raises(ValueError, match=f"non_lora_state_dict.bin.*Name {WEIGHTS}"):
            pipe.load_lora_weights(tmp_path)
        pipe.load_lora_weights(tmp_path / WEIGHTS)
    assert ["is not loaded" in str(each.message) for each in seen] == [True, True]
    assert relative_error(logits(pipe), want) < 2e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "mlp.fc1"]},
        {"target_modules": r".*language_model.*\.(q|v)_proj"},
        {"target_modules": ["q_proj", "v_proj"], "exclude_modules": r".*vision_model.*"},
        {"target_modules": ["q_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": ["up_proj"], "layers_to_transform": 1},
    ],
)
def test_tensors_outside_the_targets_are_left_out_as_by_peft(pipe, tmp_path, settings):
    whole = adapters.make(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with torch.no_grad():
        merged = peft.PeftModel.from_pretrained(tiny.oracle(tiny.F16), tmp_path).merge_and_unload()
        want = tiny.oracle_logits(merged, adapters.TEXT, [adapters.IMAGE])
    with pytest.warns(UserWarning, match="does not target"):
        pipe.load_lora_weights(tmp_path)
    assert relative_error(logits(pipe), want) < 1e-4 < 1e-2 < relative_error(whole, want)


@pytest.mark.parametrize(
    "renamed",
    [
        lambda name: name.replace(".weight", ".default.weight"),
        lambda name: f"_orig_mod.{name}",
        lambda name: name.replace("base_model.model.", "base_model.model._orig_mod.").replace(".weight", ".ocr.weight"),
    ],
)
def test_keys_from_a_plain_state_dict(pipe, tmp_path, renamed):
    want = adapters.make(tmp_path)
    tensors = {renamed(name): each.clone() for name, each in load_file(tmp_path / WEIGHTS).items()}
    save_file(tensors, tmp_path / "adapter_model.renamed.safetensors")
    pipe.load_lora_weights(tmp_path, weight_name="adapter_model.renamed.safetensors")
    assert relative_error(logits(pipe), want) < 1e-4


def test_an_adapter_from_a_later_transformers_is_named_unless_the_file_has_its_features(load, tmp_path, recwarn):
    adapters.make(folder := tmp_path / "lora", target_modules=["q_proj"])
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "org/base"}))
    with pytest.warns(UserWarning, match="other vision features"):
        (pipe := load()).load_lora_weights(folder)
    pipe.save_lora_weights(tmp_path / "ours")
    shifted = convert_checkpoint(tiny.F16, tmp_path / "shifted.gguf", type="F16", vision_features="transformers")
    recwarn.clear()
    load(shifted).load_lora_weights(folder)
    load().load_lora_weights(tmp_path / "ours")
    assert not [each for each in recwarn if "vision features" in str(each.message)]
