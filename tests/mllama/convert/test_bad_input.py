"""Each fault is named in one line, and leaves no file."""

import json
import os
import re
import signal
from unittest import mock

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

from mllama_gguf import convert_checkpoint
from mllama_gguf.apps.cli import main
from support import adapters, files, tiny
from support.system import WINDOWS, posix_only

UP = "language_model.model.layers.2.mlp.up_proj.weight"


def config(**keys):
    return lambda hf: (hf / "config.json").write_text(json.dumps(tiny.CONFIGS[tiny.F16] | keys))


def text_config(**keys):
    return config(text_config=tiny.CONFIGS[tiny.F16]["text_config"] | keys)


def tensors(**changes):
    def change(hf):
        stored = {name: tensor.clone() for name, tensor in load_file(hf / "model.safetensors").items()} | changes
        save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, hf / "model.safetensors")

    return change


def content(name, data):
    return lambda hf: (hf / name).unlink() if data is None else (hf / name).write_bytes(data)


def one_of_two_shards(hf):
    (hf / "model.safetensors").rename(hf / "model-00001-of-00002.safetensors")
    places = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", start=1)}
    (hf / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def lowercasing(hf):
    tokenizer = json.loads((hf / "tokenizer.json").read_bytes()) | {"normalizer": {"type": "Lowercase"}}
    (hf / "tokenizer.json").write_text(json.dumps(tokenizer))


def refused(capsys, out, *arguments):
    assert main(["convert", str(arguments[0]), str(out), *map(str, arguments[1:])]) == 1
    assert not out.parent.exists()
    return re.search(r"^mllama-gguf: error: (.*)\n\Z", capsys.readouterr().err, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (config(model_type="qwen2_vl"), "model_type is 'qwen2_vl'"),
        (config(quantization_config={"quant_method": "bitsandbytes"}), "quantized with bitsandbytes.*--lora"),
        (text_config(hidden_size="wide"), "hidden_size is 'wide'"),
        (text_config(hidden_act="relu"), "hidden_act is 'relu'"),
        (text_config(rope_scaling={"type": "yarn"}), "rope scaling of type 'yarn'"),
        (text_config(vocab_size=100), "too many for the model's vocab_size"),
        (text_config(intermediate_size=128), r"layers.0.mlp.gate_proj.weight has the shape \(256, 64\)"),
        (tensors(**{f"{UP}.absmax": torch.ones(4, dtype=torch.uint8)}), "quantized with bitsandbytes"),
        (tensors(**{UP: None}), "layers.2.mlp.up_proj.weight is missing"),
        (tensors(**{UP: torch.ones(256, 64, dtype=torch.int8)}), "has the type I8"),
        (tensors(**{UP: torch.full((256, 64), torch.nan)}), "layers.2.mlp.up_proj.weight: A weight is NaN"),
        (tensors(**{UP: torch.full((256, 64), torch.nan).half()}), "layers.2.mlp.up_proj.weight: A weight is NaN"),
        (tensors(**{UP: torch.full((256, 64), 1e6)}), "up_proj.weight: .* too large for F16"),
        (tensors(**{"vision_model.gated_positional_embedding.gate": torch.tensor([torch.nan])}), "gate: .*NaN"),
        (tensors(**{"score.weight": torch.ones(1)}), "score.weight has no place"),
        (one_of_two_shards, "lacks the shard model-00002-of-00002.safetensors"),
        (lambda hf: (hf / "model.safetensors").rename(hf / "pytorch_model.bin"), "pickled weights"),
        (lambda hf: os.truncate(hf / "model.safetensors", 500_000), "damaged or cut short"),
        (content("model.safetensors", b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (content("config.json", b"{"), "not valid JSON"),
        (content("config.json", None), "has no config.json"),
        (content("tokenizer.json", None), "has no tokenizer.json"),
        (content("tokenizer.json", b"{}"), "tokenizer.json is damaged"),
        (lowercasing, r"normalizes text \(Lowercase\).*other tokens"),
        (content("preprocessor_config.json", b'{"image_mean": [0.5, 0.5, 0.5]}'), "image_mean is .* only have Meta's"),
        (content("processor_config.json", b'{"image_processor": {"do_normalize": false}}'), "do_normalize is false"),
    ],
)
def test_a_damaged_checkpoint(hf, out, capsys, damage, message):
    damage(hf)
    assert re.search(message, refused(capsys, out, hf, "--type", "F16"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a --type"),
        (["--type", "Q4_K_XL"], "type must be one of F16"),
        (["--type", "F16", "--layout", "two-files"], "is for a GGUF source"),
        (["--type", "F16", "--lora-scale", "2"], "no adapter"),
        (["--type", "F16", "--lora", "./absent"], "neither a folder nor a repository"),
    ],
)
def test_a_wrong_flag(hf, out, capsys, flags, message):
    assert message in refused(capsys, out, hf, *flags)


def test_a_nan_scale_in_a_copied_matrix(tmp_path, out, capsys):
    packed = files.arrays(tiny.Q4_K_M)[name := "blk.0.ffn_up.weight"]
    packed[7, :2] = 255
    source = files.rewrite(tiny.Q4_K_M, tmp_path / "nan.gguf", tensors={name: (packed, GGMLQuantizationType.Q4_K)})
    assert f"{name}: A weight is NaN" in refused(capsys, out, source)


def test_an_adapter_for_another_model_or_as_the_source(hf, tmp_path, out, capsys):
    adapters.make(tmp_path / "lora", tiny.Q4_K_M)
    assert "adapter for another model" in refused(capsys, out, hf, "--type", "F16", "--lora", tmp_path / "lora")
    assert "Give its base model" in refused(capsys, out, tmp_path / "lora", "--type", "F16")


def test_an_existing_file_is_not_overwritten_unasked(tmp_path):
    (path := tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        convert_checkpoint("absent.gguf", path)
    with pytest.raises(FileNotFoundError):
        convert_checkpoint("absent.gguf", path, overwrite=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@posix_only
def test_a_write_that_fails_names_the_file_and_leaves_nothing(out, capsys):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        assert f"{out}: File too large" in refused(capsys, out, tiny.F16)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not out.parent.exists()


def test_a_full_disk_or_an_interrupt_leaves_nothing(out, capsys):
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=1000)):
        assert "GB free" in refused(capsys, out, tiny.F16)
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt):
        assert main(["convert", str(tiny.F16), str(out)]) == 130
    for ending in signal.SIGTERM, signal.SIGBREAK if WINDOWS else signal.SIGHUP:
        before = signal.signal(ending, signal.SIG_DFL)  # nohup would have one ignored.
        with mock.patch("os.fsync", lambda _, sent=ending: signal.raise_signal(sent)), pytest.raises(SystemExit):
            main(["convert", str(tiny.F16), str(out)])
        signal.signal(ending, before)
    assert not out.parent.exists()
