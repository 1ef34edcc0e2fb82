import functools
import gc
import itertools
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Q

from mllama_gguf import GGUFError, MllamaModel, convert_checkpoint
from mllama_gguf.loaders import files
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.quant import QuantLinear
from support import logits, noise_for, relative_error, tiny
from support.blocks import BLOCK_TYPES, random_matrix
from support.files import arrays, rewrite

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped_ranges(path):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


@linux_only
def test_weights_stay_packed_on_the_map_until_the_pipeline_goes(load, tmp_path):
    path = Path(shutil.copy(tiny.Q4_K_M, tmp_path / "no-extension"))
    pipe = load(path)
    pipe("Hello", noise_for(1, 1), max_new_tokens=2)
    matrices = [(p.data_ptr(), p.nbytes) for p in pipe.model.parameters() if p.ndim == 2]
    assert all(any(address in mapped for mapped in mapped_ranges(path)) for address, _ in matrices)
    assert 0.95 < sum(size for _, size in matrices) / path.stat().st_size < 1
    del pipe
    gc.collect()
    assert not mapped_ranges(path)


@linux_only
def test_disable_mmap(load, tmp_path):
    path = shutil.copy(tiny.F16, tmp_path)
    pipe = load(path, disable_mmap=True)
    assert not mapped_ranges(path)
    assert torch.equal(logits(pipe), logits(load()))


def test_writing_to_a_weight_leaves_the_file_alone(tmp_path):
    path = Path(shutil.copy(tiny.F16, tmp_path))
    MllamaModel.from_single_file(path, device="cpu").output.weight.zero_()
    assert path.read_bytes() == tiny.F16.read_bytes()


@pytest.mark.parametrize("qtype", [Q.F32, Q.BF16, Q.Q8_0], ids=lambda qtype: qtype.name)
def test_any_tensor_can_have_any_type(load, tmp_path, qtype):
    fitting = {name: array for name, array in arrays(tiny.F16).items() if array.shape[-1] % 32 == 0}
    packed = {name: (gguf.quantize(array.astype(np.float32), qtype), qtype) for name, array in fitting.items()}
    dense = {name: gguf.dequantize(*entry) for name, entry in packed.items()}
    want = logits(load(rewrite(tiny.F16, tmp_path / "dense", tensors=dense)))
    path = rewrite(tiny.F16, tmp_path / "packed", tensors=packed)
    assert relative_error(logits(load(path, kernels="torch")), want) < 1e-5
    assert relative_error(logits(load(path)), want) < 5e-2


def test_a_file_with_every_type_runs_on_the_fast_kernels(load, tmp_path):
    names = [name for name, array in arrays(tiny.Q4_K_M).items() if array.dtype == np.uint8]
    shapes = {tensor.name: tensor.shape[::-1] for tensor in gguf.GGUFReader(tiny.Q4_K_M).tensors}
    assert len(names) >= len(BLOCK_TYPES)
    packed, dense = {}, {}
    for name, qtype in zip(names, itertools.cycle(BLOCK_TYPES)):
        data, dense[name] = (part.numpy() for part in random_matrix(qtype, *map(int, shapes[name])))
        packed[name] = data, qtype
    want = logits(load(rewrite(tiny.Q4_K_M, tmp_path / "dense", tensors=dense), kernels="torch"))
    path = rewrite(tiny.Q4_K_M, tmp_path / "packed", {"general.name": None}, packed)
    assert relative_error(logits(load(path, kernels="torch")), want) < 1e-5
    assert all(layer.native for layer in load(path).model.modules() if isinstance(layer, QuantLinear))


@pytest.mark.parametrize("alignment", [1, 2, 8, 24, 4096])
@pytest.mark.parametrize("disable_mmap", [False, True])
def test_any_alignment(load, tmp_path, tiny_logits, alignment, disable_mmap):
    for padding in "", "x":  # One of the two puts the tensors of an unaligned file at odd addresses.
        path = rewrite(tiny.F16, tmp_path / f"m{padding}", {"general.name": f"m{padding}"}, alignment=alignment)
        assert relative_error(logits(load(path, disable_mmap=disable_mmap)), tiny_logits) < 1e-6


def test_no_weight_is_read_from_a_file_that_does_not_fit(load, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(files, "_copy", lambda _, info: sizes.append(info.nbytes) or torch.ones(info.nbytes).byte())
    for keys in {"mllama.feed_forward_length": 128}, {"tokenizer.ggml.merges": ["no such"]}:
        with pytest.raises(GGUFError):
            load(rewrite(tiny.F16, tmp_path / "m", keys), disable_mmap=True)
    assert max(sizes) <= 32  # Only gates and the rope's divisors.


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "'gemma3'"),
        ({"mllama.block_count": None}, {}, "block_count is missing"),
        ({"mllama.block_count": 10**9}, {}, "block_count is 1000000000"),
        ({"mllama.embedding_length": "wide"}, {}, "not of type int"),
        ({"mllama.attention.head_count": 5}, {}, "5 heads"),
        ({"mllama.attention.cross_attention_layers": [9]}, {}, r"\[9\]"),
        ({"mllama.feed_forward_length": 128}, {}, "ffn_gate.weight has the shape"),
        ({"mllama.vision.intermediate_layers_indices": [1, 7]}, {}, "intermediate layers"),
        ({"tokenizer.ggml.model": "llama"}, {}, "SentencePiece"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "merges"),
        ({"tokenizer.ggml.merges": ["Ċ Ċ", "ĊĊ ĊĊ"]}, {}, "merges"),  # From the fuzzer: longer than every token.
        ({"tokenizer.ggml.merges": ["ĊĊ "]}, {}, "merges"),
        ({}, {"blk.2.attn_q.weight": None}, "blk.2.attn_q.weight is missing"),
        ({}, {"extra.weight": np.zeros(3, np.float32)}, "extra.weight has no place"),
        ({}, {"v.blk.0.attn_norm.weight": None}, "v.blk.0.attn_norm.weight is missing"),
        ({}, {"output.weight": np.zeros((3, 64), np.int8)}, "type I8"),
        ({"mllama.rope.dimension_count": 8}, {}, "dimension_count is 8"),
        ({"mllama.vision.image_size": 448}, {}, "v.position_embd.weight has the shape"),
        ({"tokenizer.ggml.pre": "unheard-of"}, {}, "pre-tokenizer 'unheard-of'"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "not positive"),
        ({}, {"output.weight": None}, "output.weight is missing"),
        ({}, {"v.blk.0.ln1.weight": np.zeros(64, np.float32)}, "stored twice"),
        ({}, {"token_embd.weight": np.zeros((9, 64), np.float16)}, "9 rows"),
    ],
)
def test_a_file_that_does_not_fit_is_named_with_the_cause(load, tmp_path, keys, tensors, message):
    with pytest.raises(GGUFError, match=f"odd.gguf: .*{message}"):
        load(rewrite(tiny.F16, tmp_path / "odd.gguf", keys, tensors))


def test_keywords(load):
    assert load().dtype == torch.float32
    assert load(torch_dtype=torch.bfloat16, local_files_only=True, token=False).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="'kernel'"):
        load(kernel="torch")
    for bad in {"kernels": "fast"}, {"dtype": torch.int8}, {"max_length": 0}, {"layout": "new"}, {"layout": True}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            load(**bad)


def test_keys_that_the_specification_allows_and_we_do_not_use(load, tmp_path, tiny_logits):
    keys = {"tokenizer.nested": [[[1, 2], [3]], [["a"]]], "k" * 65535: 1}
    pipe = load(path := rewrite(tiny.F16, tmp_path / "m", keys))
    assert load_checkpoint(path).metadata.values.items() >= keys.items()
    with pytest.warns(UserWarning, match="tokenizer.nested.*left out"):
        pipe.save_pretrained(tmp_path / "saved")
        convert_checkpoint(path, tmp_path / "converted")
    for each in pipe, pipe.from_pretrained(tmp_path / "saved", device="cpu"), load(tmp_path / "converted"):
        assert torch.equal(logits(each), tiny_logits)
    deep = functools.reduce(lambda inner, _: [inner], range(33), 1)
    with pytest.raises(GGUFError, match="limit of 32"):
        load(rewrite(tiny.F16, tmp_path / "deep", {"deep": deep}))
