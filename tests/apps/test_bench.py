import json
import re
from unittest import mock

import pytest
import torch

from mllama_gguf.apps.bench import mllama as bench
from mllama_gguf.apps.bench import report as common
from mllama_gguf.apps.cli import main
from mllama_gguf.mllama.vision import VisionTower
from support import tiny


def test_the_report(capsys):
    with mock.patch.object(VisionTower, "forward", autospec=True, side_effect=VisionTower.forward) as tower:
        assert main(["bench", str(tiny.Q4_K_M), "--tiles", "3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["picture"]["tiles"], report["compiled"]) == (1, 3, False)
    assert all(figure > 0 for figure in [*report["text"].values(), *report["picture"].values(), report["peak_memory"]])
    assert [int(call.args[3].sum()) for call in tower.call_args_list] == [3]  # Once, for two questions.
    assert (report["kind"], report["peak_gpu_memory"] is None) == ("mllama", report["device"] == "cpu")
    assert re.search(r"Decode +[\d.]+ tokens/s, [\d.]+ GB/s, \d+% of", bench.render(report))


def test_without_an_image_or_the_kernels(capsys):
    assert main(["bench", "demo", "--tiles", "0", "--kernels", "torch"]) == 0
    out = capsys.readouterr().out
    assert "torch kernels" in out
    assert "Image" not in out


def test_the_gpu_is_named_with_its_peak_memory(demo):
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, device_count=lambda: 2, max_memory_reserved=[3e9, 4e9].__getitem__
    ):
        peak = common.peak_gpu_memory()
    with (
        mock.patch.object(common, "execution_device", return_value=torch.device("cuda:0")),
        mock.patch("torch.cuda.get_device_name", return_value="NVIDIA H100"),
    ):
        text = common.table(bench.setting(demo) | {"peak_gpu_memory": peak, "peak_memory": None}, [])
    assert re.search(r"Device +NVIDIA H100\n.* on cuda:0 .*\nPeak GPU memory +7.00 GB$", text)


def test_a_stop_token_does_not_cut_a_run_short(demo):
    stop = torch.tensor(demo.processor.prompter.tokenizer.eos_id)
    with mock.patch("mllama_gguf.engine.sampling.draw", return_value=stop):
        stats = bench.Bench(demo).run(10, 7, rows=2)
    assert (stats.prompt_tokens, stats.new_tokens) == (20, 14)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tiles", "5"], "1 to 4 tiles"),
        (["--max-length", "99"], "above 256"),
        (["--pixels", "512"], "--pixels does not apply to demo, which is a language model"),
    ],
)
def test_a_mistake_gives_one_line(capsys, flags, message):
    assert main(["bench", "demo", *flags]) == 1
    assert re.fullmatch(f"mllama-gguf: error: .*{message}.*\n", capsys.readouterr().err)
