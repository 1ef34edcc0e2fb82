"""The command for a GPU, as far as it runs without one."""

import json
import sys

import pytest
import torch

import on_gpu
from mllama_gguf.quant import QuantLinear
from support import logits, relative_error, tiny


def test_results_are_written_for_stages_that_finish_and_those_that_fail(tmp_path, monkeypatch, capsys):
    options = "--device", "cpu", "--model", tmp_path / "absent.gguf", "--out", tmp_path / "out.json"
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", *map(str, options), "--only", "copy", "--only", "eager"])
    assert on_gpu.main() == 1
    stages = json.loads((tmp_path / "out.json").read_text())["stages"]
    assert (stages["copy"]["status"], stages["eager"]["status"]) == ("ok", "failed")
    assert stages["copy"]["bytes_per_second"] > 0
    assert "No such file" in stages["eager"]["stderr"]
    assert "100% of the copy rate" in capsys.readouterr().out


def test_a_stage_is_ended_at_its_limit():
    assert on_gpu.run(["-c", "import time; time.sleep(600)"], 0.1)["status"] == "out of time"


@pytest.mark.parametrize("stage", ["plain", "dense"])
def test_a_stage_measures(stage):
    result = on_gpu.generate(stage, tiny.F16, torch.device("cpu"))
    assert result["tokens_per_second"] > 0
    assert (result["kernels"], result["dtype"]) == ("torch", "bfloat16" if stage == "dense" else "float32")


def test_the_dense_model_is_the_same_model(load):
    pipe = load(tiny.Q4_K_M, kernels="torch")
    want = logits(pipe)
    on_gpu.make_dense(pipe.model)
    assert not any(isinstance(layer, QuantLinear) for layer in pipe.model.modules())
    assert relative_error(logits(pipe), want) < 1e-5
