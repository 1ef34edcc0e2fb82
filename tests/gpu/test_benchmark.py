"""The command for a GPU, as far as it runs without one."""

import contextlib
import json
import sys
import time
import zipfile

import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Q

import gpu_flux
import gpu_stages
import on_gpu
from harness import Python, stream
from mllama_gguf.quant import QuantLinear
from random_weights import write_gguf
from support import logits, relative_error, tiny
from support.transformer_files import dense


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Returns the exit status, and the stages in the file of results."""

    def run(*options):
        usual = "--device", "cpu", "--out", tmp_path / "out.json", "--work", tmp_path / "work"
        monkeypatch.setattr(sys, "argv", ["on_gpu.py", *map(str, usual + options)])
        return on_gpu.main(), json.loads((tmp_path / "out.json").read_text())["stages"]

    return run


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """Call it with the text of a program that takes the place of every stage."""

    def use(program):
        (tmp_path / "gpu_stages.py").write_text(program)
        (tmp_path / "make_full_size.py").write_text("import sys; open(sys.argv[1], 'x').close()")
        monkeypatch.setattr(on_gpu, "HERE", tmp_path)

    return use


@pytest.fixture
def flux(tmp_path):
    """A small file where the Flux stages keep theirs. diffusers converts the authors' names only at full width."""
    model, folder = dense(gpu_flux.FLUX), tmp_path / "work" / "flux"
    model.save_config(folder)
    state = model.state_dict()
    entries = [(name, tuple(weight.shape), Q.Q8_0 if weight.ndim == 2 else Q.F32) for name, weight in state.items()]
    return write_gguf(folder / "transformer.gguf", {"general.architecture": "flux"}, entries)


@pytest.mark.slow
def test_results_are_written_for_stages_that_finish_and_those_that_fail(command, tmp_path, capsys):
    status, stages = command("--model", tmp_path / "absent.gguf", "--only", "eager", "--only", "copy")
    assert (status, list(stages)) == (1, ["copy", "eager"])
    assert (stages["copy"]["status"], stages["eager"]["status"]) == ("ok", "failed")
    assert stages["copy"]["bytes_per_second"] > 0
    out = capsys.readouterr().out
    assert "100% of the copy rate" in out
    assert "No such file" in out


def test_a_figure_is_in_the_file_before_its_stage_ends(command, stand_ins, tmp_path):
    stand_ins(f"""
import pathlib, time
print('{{"rounds": 1}}', flush=True)
while '"rounds": 1' not in pathlib.Path({str(tmp_path / "out.json")!r}).read_text():
    time.sleep(0.01)
""")
    assert command("--only", "copy", "--minutes", 1)[0] == 0


def test_a_later_call_keeps_the_other_stages_and_the_random_file(command, stand_ins, tmp_path):
    stand_ins("import json, sys; print(json.dumps({'ran': sys.argv[1]}))")
    command("--only", "eager")
    status, stages = command("--only", "dense")
    assert (status, list(stages)) == (0, ["file", "eager", "dense"])
    assert (stages["eager"]["ran"], stages["dense"]["ran"]) == ("eager", "dense")
    with pytest.raises(SystemExit, match="does not hold results for the model other"):
        command("--only", "dense", "--model", "other")


def test_the_stages_import_the_wheels(command, stand_ins, tmp_path):
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('{\"carried\": true}')")
        wheel.writestr("carried-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1\n")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    stand_ins("import carried")
    status, stages = command("--wheels", tmp_path, "--only", "copy")
    assert (status, stages["copy"]["carried"]) == (0, True)


def test_a_stage_is_ended_at_its_limit_with_its_workers_and_keeps_its_figures():
    program = """
import json, subprocess, sys
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(json.dumps({"worker": worker.pid}), flush=True)
worker.wait()
"""
    _, figures, ending = stream(Python(), ["-c", program], 5)
    assert ending["status"] == "out of time"
    deadline = time.monotonic() + 30  # A killed process takes a moment to end.
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(figures["worker"]).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("stage", ["plain", "dense"])
def test_a_stage_measures(stage):
    loaded, *_, result = gpu_stages.generate(stage, tiny.F16, torch.device("cpu"))
    assert result["tokens_per_second"] > 0
    assert (loaded["kernels"], loaded["dtype"]) == ("torch", "bfloat16" if stage == "dense" else "float32")


def test_the_dense_model_is_the_same_model(load):
    pipe = load(tiny.Q4_K_M, kernels="torch")
    want = logits(pipe)
    gpu_stages.make_dense(pipe.model)
    assert not any(isinstance(layer, QuantLinear) for layer in pipe.model.modules())
    assert relative_error(logits(pipe), want) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("stage", gpu_flux.SIDES)
def test_a_flux_stage_compares_its_sides(command, flux, capsys, stage):
    status, stages = command("--only", stage, "--pixels", 32)
    assert (status, list(stages)) == (0, [stage]), stages[stage]["stderr"]
    sides = stages[stage]["steps"]["32"]
    assert tuple(sides) == gpu_flux.SIDES[stage]
    assert (sides["dense"]["speed"], sides["dense"]["error"]) == (1, 0)
    assert all(side["seconds"] > 0 and side["error"] < 0.05 for side in sides.values())
    assert "Speed over dense" in capsys.readouterr().out


def test_the_dense_flux_is_diffusers_own(flux):
    model, want = gpu_flux.load("dense", flux, torch.device("cpu")), dense(gpu_flux.FLUX)
    assert all(type(ours) is type(theirs) for ours, theirs in zip(model.modules(), want.modules(), strict=True))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
