"""What an export holds, against transformers and the pipeline."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from mllama_gguf import export_programs
from support import exports, files, llama, noise_for, relative_error, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
ONLY_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["mllama_gguf", "gguf", "diffusers", "safetensors", "tokenizers", "PIL"]))
del sys.argv[0]
runpy.run_path(sys.argv[0])
"""


def test_the_fast_kernels_generate_as_eager(exported, load):
    pipe, prompts, images = load(tiny.Q4_K_M), ["And what about this one, then?", "Hi"], [noise_for(2, 2), None]
    want = pipe(prompts, images, temperature=0, max_new_tokens=6).sequences
    assert exports.greedy_tokens(exported, pipe, prompts, images, 6) == want


@pytest.mark.parametrize("grid", [(1, 1), (1, 2)])
def test_a_small_image_differs_from_eager_only_by_rounding(exported, load, grid):
    """int8 rounds by an image's statistics, and an export's take in an empty tile. So a near tie may go either way."""
    pipe, image, seen = load(tiny.Q4_K_M), noise_for(*grid), []
    record = [lambda _, scores: seen.append(scores[0].clone()) or scores]
    (answer,) = pipe("Hello", image, temperature=0, max_new_tokens=6, logits_processor=record).sequences
    steps = exports.steps_of(exported, pipe, ["Hello"], [image])
    got = [next(steps), *(steps.send([token]) for token in answer[:-1])]
    assert relative_error(torch.cat(got), torch.stack(seen)) < 5e-2


@pytest.mark.slow
def test_plain_programs_need_only_torch_and_equal_transformers(tmp_path, thin, pipe, oracles):
    export_programs(thin, tmp_path, prompt=exports.PROMPTS, image=exports.IMAGES, max_length=64, kernels="torch")
    assert exports.manifest_of(tmp_path)["imports"] == []
    given, first = exports.sample(tmp_path, "prefill", "inputs"), exports.sample(tmp_path, "decode", "inputs")
    for row, image in enumerate(exports.IMAGES):
        ids = [*given["input_ids"][row, : given["lengths"][row]].tolist(), int(first["input_ids"][row])]
        want = oracles[tiny.F16](**tiny.oracle_inputs(ids, [image] if image else []), use_cache=False).logits[0, -2:]
        got = [exports.sample(tmp_path, program, "expected")["logits"][row] for program in ("prefill", "decode")]
        assert relative_error(torch.stack(got), want) < 2e-5

    command = [sys.executable, "-c", ONLY_TORCH, EXAMPLES / "run_export.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    room = 64 - int(given["lengths"].max())
    answers = pipe(exports.PROMPTS, exports.IMAGES, temperature=0, max_new_tokens=min(room, 32)).sequences
    stops = exports.manifest_of(tmp_path)["stop_ids"]
    texts = [tiny.TOKENIZER.decode([t for t in answer if t not in stops], False) for answer in answers]
    assert printed == "".join(f"{text}\n" for text in texts)


@pytest.mark.parametrize("imports", ["mllama_gguf.quant, torch", "torch, mllama_gguf"])
def test_the_fast_kernels_need_only_our_import(exported, imports):
    assert exports.manifest_of(exported)["imports"] == ["mllama_gguf.quant"]
    names = "expand", "linear", "self_attention_layers", "cross_attention_layer"
    code = f"import sys, {imports}; [getattr(torch.ops.mllama_gguf, name) for name in {(*names, 'attention', 'step')}]"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'diffusers' not in sys.modules"], check=True)
    graph = torch.export.load(exported / "decode.pt2").graph
    ours = {node.target.name() for node in graph.nodes if getattr(node.target, "namespace", "") == "mllama_gguf"}
    assert ours == {f"mllama_gguf::{name}" for name in names}


def test_the_samples_run_as_the_manifest_says(exported):
    manifest, weights = exports.manifest_of(exported), load_file(exported / "weights.safetensors")
    for name, entry in manifest["programs"].items():
        given = exports.sample(exported, name, "inputs")
        assert list(given) == [each["name"] for each in entry["inputs"]] + entry["state"]
        program = torch.export.load(exported / entry["file"])
        assert not program.state_dict
        outputs = program.module()(*given.values(), *map(weights.get, entry["weights"]))
        torch.testing.assert_close(list(outputs), list(exports.sample(exported, name, "expected").values()))
        if name == "prefill":  # It wrote in place what decode starts from.
            after = exports.sample(exported, "decode", "inputs")
            torch.testing.assert_close([given[key] for key in entry["state"]], [after[key] for key in entry["state"]])
            assert all(after[key].any() for key in entry["state"])
        for file in (entry["samples"][0]["inputs"] | entry["samples"][0]["expected"]).values():
            raw = np.fromfile(exported / file["bin"], file["dtype"]).reshape(file["shape"])
            np.testing.assert_array_equal(raw, np.load(exported / file["npy"]), strict=True)


def test_weights_stay_packed_and_are_stored_once(exported):
    weights, stored = load_file(exported / "weights.safetensors"), files.arrays(tiny.Q4_K_M)
    np.testing.assert_array_equal(weights["blk.0.ffn_up.weight"], stored["blk.0.ffn_up.weight"], strict=True)
    assert exports.manifest_of(exported)["weights"]["blk.0.ffn_up.weight"]["type"] == "Q4_K"
    assert (exported / "weights.safetensors").stat().st_size < 1.02 * tiny.Q4_K_M.stat().st_size
    for path in exported.glob("*.pt2"):
        sizes = [each.file_size for each in zipfile.ZipFile(path).infolist() if "/data/" in each.filename]
        assert sum(sizes) - 4 * 2**16 * (4 * 2**16 in sizes) < 2000  # It may hold the table of every half.
        assert str(EXAMPLES.parent).encode() not in path.read_bytes()
    tokenizer = Tokenizer.from_file(str(exported / "tokenizer.json"))
    assert tokenizer.encode("Hi there", add_special_tokens=False).ids == tiny.TOKENIZER.encode("Hi there").ids[-8:]


def test_a_text_only_model_with_tied_weights(tmp_path, load):
    model = llama.make(tmp_path / "llama.gguf", tie_word_embeddings=True)
    out = export_programs(tmp_path / "llama.gguf", tmp_path / "out", prompt="Hello", batch_size=2, verify=True).parent
    assert list(exports.manifest_of(out)["programs"]) == ["prefill", "decode"]
    want = model(exports.sample(out, "prefill", "inputs")["input_ids"]).logits[:, -1]
    assert relative_error(exports.sample(out, "prefill", "expected")["logits"], want) < 2e-5


def test_the_text_half_of_a_two_file_model(tmp_path, halves):
    export_programs(halves[0], tmp_path, prompt="Hello", max_length=32, verify=True)
    assert not any("cross" in name for name in exports.manifest_of(tmp_path)["weights"])


def test_several_images_in_a_row_and_unlike_empty_tiles(tmp_path, load):
    name = "v.pre_tile_position_embd.weight"
    table = np.random.RandomState(0).randn(*files.arrays(tiny.F16)[name].shape).astype(np.float32)
    file, images = (
        files.rewrite(tiny.F16, tmp_path / "m.gguf", tensors={name: table}),
        [noise_for(2, 2), noise_for(1, 1)],
    )
    with pytest.warns(UserWarning, match="embeds each empty tile differently"):
        export_programs(file, tmp_path / "out", prompt="These two?", image=images, max_length=48, verify=True)
    samples = exports.manifest_of(tmp_path / "out")["programs"]["encode"]["samples"]
    assert [sample["places"] for sample in samples] == [[{"row": 0, "start": 0}], [{"row": 0, "start": 68}]]


def test_without_an_image_encode_still_has_a_real_sample(tmp_path):
    export_programs(tiny.F16, tmp_path, prompt="Hello", max_length=32, verify=True)
    assert exports.sample(tmp_path, "encode", "inputs")["pixel_values"].std() > 0.5
    assert not exports.sample(tmp_path, "prefill", "inputs")["cross_attention_mask"].any()
