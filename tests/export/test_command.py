"""The command: its check, its refusals, and what a failure leaves."""

import errno
import hashlib
import json
import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mllama_gguf import export_programs
from mllama_gguf.apps.cli import main
from mllama_gguf.export.verify import Comparison
from support import exports, files, tiny

IMAGE = str(Path(__file__).parents[2] / "examples" / "red-circle.png")


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def check(folder, source=tiny.Q4_K_M):
    return main(["export", str(source), str(folder), "--verify-only", "--prompt", "What?", "Hi", "--image", IMAGE])


def edit_manifest(folder, **keys):
    (folder / "manifest.json").write_text(json.dumps(exports.manifest_of(folder) | keys))


def test_it_exports_and_verifies(tmp_path, capsys, demo):
    prompts = ["What is in this image?", "Hi"]
    assert main(["export", "demo", str(tmp_path), "--prompt", *prompts, "--image", IMAGE, "--verify"]) == 0
    rows = re.findall(r"^ +\d+ +(\d) +\S+ +\S+ +\d+ +(\d+)  same$", capsys.readouterr().out, re.MULTILINE)
    tokens = [[int(token) for prompt, token in rows if prompt == number] for number in "12"]
    assert tokens == demo(prompts, [IMAGE, None], temperature=0, max_new_tokens=16).sequences


@pytest.mark.parametrize("name", ["weights.safetensors", "decode.pt2", "samples/decode/expected/logits.bin"])
def test_a_flipped_bit_fails_the_check(copy, capsys, name):
    data = bytearray((copy / name).read_bytes())
    data[len(data) // 2] ^= 1
    (copy / name).write_bytes(data)
    assert check(copy) == 1
    assert f"{name} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("factor", "verdict"), [(0.5, "MISMATCH"), (torch.nan, "NOT FINITE")])
def test_wrong_results_fail_the_check_even_with_a_true_checksum(copy, capsys, factor, verdict):
    path = copy / "weights.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["blk.0.ffn_norm.weight"] *= factor
    save_file(weights, path)
    edit_manifest(copy, sha256={path.name: hashlib.sha256(path.read_bytes()).hexdigest()})
    assert check(copy) == 1
    out, err = capsys.readouterr()
    assert verdict in out
    assert "The export is wrong: at step 1" in err


def test_an_export_that_names_no_precision_is_checked_in_full_precision(tmp_path, capsys, exported):
    flags = ["--prompt", "What?", "Hi", "--image", IMAGE, "--max-length", "64", "--vision-precision", "full"]
    assert main(["export", str(tiny.Q4_K_M), str(tmp_path), *flags]) == 0
    for folder, precision in (exported, "auto"), (tmp_path, "full"):
        assert exports.manifest_of(folder)["vision_precision"] == precision
        assert ("int8_linear" in torch.export.load(folder / "encode.pt2").graph_module.code) == (precision == "auto")

    released = {key: value for key, value in exports.manifest_of(tmp_path).items() if key != "vision_precision"}
    (tmp_path / "manifest.json").write_text(json.dumps(released))
    with mock.patch("mllama_gguf.quant.int8.linear", side_effect=AssertionError):
        assert check(tmp_path) == 0
    assert "Verified" in capsys.readouterr().out


def test_another_token_passes_only_as_a_tie():
    want = torch.tensor([4.0, 3.999, *[-1.0] * 998])
    assert Comparison.of(want + torch.eye(1000)[1] * 0.002, want).verdict(1e-3) == "tie"
    want[1] = 3.98
    assert Comparison.of(want + torch.eye(1000)[1] * 0.025, want).verdict(1e-3) == "MISMATCH"


def test_the_check_names_another_model_and_a_later_format(copy, capsys):
    assert check(copy, tiny.F16) == 1
    assert "of another model" in capsys.readouterr().err
    edit_manifest(copy, format_version=2)
    assert check(copy) == 1
    assert "format 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-length", "10"], r"Prompt 1 has \d+ tokens"),
        (["--max-length", "0"], "max_length must be"),
        (["--max-length", "131073"], "the limit is 131072"),
        (["--prompt", "Two", "--batch-size", "1"], "2 prompts, and the batch size is 1"),
        (["--batch-size", "257"], "the limit is 256"),
        (["--prompt", "Two", *["--image", IMAGE] * 3], "3 for 2 prompts"),
        (["--image", "absent.png"], "absent.png: No such file"),
        (["--verify-only"], "manifest.json: No such file"),
        (["--verify-only", "--target", "pt2"], "brings its own"),
    ],
)
def test_a_mistake_is_refused_before_work_starts(tmp_path, capsys, flags, message):
    assert main(["export", "demo", str(tmp_path / "out"), "--prompt", "Hi", *flags]) == 1
    assert re.fullmatch(f"mllama-gguf: error: .*{message}.*\n", capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


def test_an_out_that_holds_files_is_left_alone(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(FileExistsError, match="already holds files, such as mine"):
        export_programs("absent.gguf", tmp_path, prompt="Hi")
    with pytest.raises(NotADirectoryError):
        export_programs("absent.gguf", tmp_path / "mine", prompt="Hi")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_what_is_missing_is_named_first(tmp_path):
    with mock.patch("mllama_gguf.export.targets.find_spec", lambda _: None), pytest.raises(ImportError, match="pip"):
        export_programs("absent.gguf", tmp_path, prompt="Hi", target="iree")
    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=1000)), pytest.raises(OSError, match="GB free"):
        export_programs("demo", tmp_path, prompt="Hi")
    with pytest.raises(TypeError, match="'device'"):
        export_programs("demo", tmp_path, prompt="Hi", device="cpu")
    assert not any(tmp_path.iterdir())


def test_a_failure_leaves_nothing(tmp_path):
    command, trace = ["export", "demo", str(tmp_path / "a" / "b"), "--prompt", "Hi"], "torch.export.export"
    with mock.patch(trace, side_effect=OSError(errno.ENOSPC, "No space left")):
        assert main(command) == 1
    with mock.patch(trace, side_effect=KeyboardInterrupt):
        assert main(command) == 130
    with mock.patch(trace, lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(SystemExit):
        main(command)
    assert not any(tmp_path.iterdir())


def test_a_model_that_gives_nan_is_not_exported(tmp_path):
    file = files.rewrite(tiny.F16, tmp_path / "m.gguf", tensors={"output_norm.weight": np.full(64, np.nan, "f4")})
    with pytest.raises(FloatingPointError, match="not finite"):
        export_programs(file, tmp_path / "out", prompt="Hi")
    assert not (tmp_path / "out").exists()
