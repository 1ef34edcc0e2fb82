import json
import re
import subprocess
import sys
from unittest import mock

import diffusers
import pytest
import torch

from mllama_gguf import load_transformer
from mllama_gguf.apps.bench import diffusion as bench
from mllama_gguf.apps.cli import main
from mllama_gguf.diffusion import inputs
from support.families import FAMILIES, PUBLISHED
from support.transformer_files import config_of, dense, write_model

FLUX, QWEN, WAN = "FluxTransformer2DModel", "QwenImageTransformer2DModel", "WanTransformer3DModel"
CPU = torch.device("cpu")
LONG_TEXT = {"ZImageTransformer2DModel": {"axes_lens": [1536, 16, 16]}}


@pytest.fixture
def arguments(tmp_path):
    """Those that time a family's small model."""

    def write(name=FLUX):
        file = write_model(tmp_path / "model.gguf", dense(name).state_dict())
        (tmp_path / "config.json").write_text(json.dumps(config_of(name) | LONG_TEXT.get(name, {})))
        return ["bench", str(file), "--config", str(tmp_path), "--pixels", "48"]

    return write


@pytest.mark.parametrize("name", inputs.FAMILIES)
def test_the_report(arguments, capsys, name):
    assert main([*arguments(name), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["kind"], report["model"], report["image_tokens"]) == (1, "diffusion", name, 9)
    assert [step["seconds"] > 0 for step in report["steps"].values()] == [True, True]
    assert re.search(r"\nStep +[\d.]+ s, .*\nStep, full precision +[\d.]+ s", bench.render(report))


def test_each_precision_is_set_before_its_steps(arguments):
    calls = mock.Mock(**{"step.return_value": 8.0})
    with (
        mock.patch("mllama_gguf.diffusion.compilable.use_precision", calls.use),
        mock.patch.object(bench, "_time_step", calls.step),
    ):
        assert main(arguments()) == 0
    events = [call.args[1] if call[0] == "use" else "step" for call in calls.mock_calls]
    assert events[1:] == ["auto", *["step"] * 4, "full", *["step"] * 4]  # A first step, and three that fill the time.


def test_the_command_takes_a_saved_folder(arguments, tmp_path):
    load_transformer(arguments()[1], config=tmp_path).save_pretrained(tmp_path / "saved")
    flags = "--pixels", "32", "--dtype", "bfloat16", "--kernels", "torch", "--device", "cpu"
    command = sys.executable, "-m", "mllama_gguf", "bench", tmp_path / "saved", *flags
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert re.search(r"diffusers [\d.]+.*torch kernels on cpu .* bfloat16\n.*32 x 32", run.stdout, re.DOTALL), (
        run.stderr
    )


@pytest.mark.slow
def test_compiled(arguments, capsys):
    torch._dynamo.reset()
    (counts := torch._dynamo.utils.counters["stats"]).clear()
    assert main([*arguments(), "--compile"]) == 0
    assert ", compiled" in capsys.readouterr().out
    assert counts["unique_graphs"] >= 2


@pytest.mark.parametrize(
    "flags",
    [["--tiles", "0"], ["--max-length", "8192"], ["--no-draft"], ["--lora", "style"], ["--max-memory", "6GB"]],
)
def test_a_language_models_flag_is_refused(arguments, capsys, flags):
    assert main([*arguments(), *flags]) == 1
    assert re.fullmatch(f"mllama-gguf: error: {flags[0]} does not apply .* diffusion .*\n", capsys.readouterr().err)


@pytest.mark.parametrize("words", [2, 6], ids=["alone", "with its config"])
def test_another_family_is_told_which_are_taken(arguments, capsys, words):
    assert main(arguments("SanaTransformer2DModel")[:words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert all(name.partition("Transformer")[0] in line for name in inputs.FAMILIES)


@pytest.mark.parametrize("pixels", ["0", "100", "8192", "wide"])
def test_a_bad_size(capsys, pixels):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "flux.gguf", "--pixels", pixels])
    assert "must be a multiple of 16" in capsys.readouterr().err


def test_every_published_family_has_inputs():
    assert {name for name, _ in PUBLISHED.values()} == inputs.FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (FLUX, {"guidance_embeds": False}),
        (FLUX, {"in_channels": 96, "out_channels": 32}),
        ("Flux2Transformer2DModel", {"guidance_embeds": False}),
        (QWEN, {"zero_cond_t": True}),
        (QWEN, {"use_additional_t_cond": True, "use_layer3d_rope": True}),
        (WAN, {"image_dim": 32, "added_kv_proj_dim": 64}),
        (WAN, {"image_dim": 32, "added_kv_proj_dim": 64, "pos_embed_seq_len": 514}),
    ],
)
@torch.no_grad()
def test_the_inputs_fit_a_variant(name, settings):
    model = getattr(diffusers, name)(**FAMILIES[name].config | settings)
    (output,) = model(**inputs.step_inputs(model, 48, CPU, torch.float32))
    assert output.numel() == 9 * 32
    assert output.isfinite().all()
