"""Whole files in the types that the `gguf` package cannot expand."""

import numpy as np
import pytest
import torch

from mllama_gguf import GGUFError, MllamaPipeline, convert_checkpoint, load_model
from mllama_gguf.quant import QuantEmbedding, QuantLinear
from support import llama, relative_error
from support.blocks import BEYOND_GGUF, random_matrix

each_type = pytest.mark.parametrize("qtype", BEYOND_GGUF, ids=lambda qtype: qtype.name)
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
MATRICES = {  # With their names in transformers, and their shapes.
    "token_embd.weight": ("model.embed_tokens.weight", (llama.TOKENIZER.get_vocab_size(), 128)),
    "blk.0.attn_v.weight": ("model.layers.0.self_attn.v_proj.weight", (64, 128)),
    "blk.1.ffn_down.weight": ("model.layers.1.mlp.down_proj.weight", (128, 384)),
}
IDS = torch.arange(5, 45)[None]


def make(path, qtype, **more):
    """Writes a Llama whose `MATRICES` have the type. Returns transformers' logits for it."""
    matrices = {name: random_matrix(qtype, *shape) for name, (_, shape) in MATRICES.items()}
    tensors = {name: (packed.numpy(), qtype) for name, (packed, _) in matrices.items()}
    model = llama.make(path, {"llama.context_length": 64}, tensors | more, **SIZES)
    for name, (_, values) in matrices.items():
        model.get_parameter(MATRICES[name][0]).copy_(values)
    return model(IDS).logits


def assert_packed(model, qtype):
    layers = [each for each in model.modules() if isinstance(each, QuantLinear | QuantEmbedding)]
    ours = [layer for layer in layers if layer.qtype == qtype]
    for layer, (_, shape) in zip(ours, MATRICES.values(), strict=True):
        assert torch.equal(layer.weight, random_matrix(qtype, *shape)[0])


@each_type
def test_a_file_gives_the_logits_of_transformers(load, tmp_path, qtype):
    want = make(path := tmp_path / "model.gguf", qtype)
    assert relative_error(load(path, kernels="torch").model(IDS).logits, want) < 1e-5
    assert relative_error(load_model(path, device="cpu", kernels="torch")[0](IDS).logits, want) < 1e-5
    model = load(path).model
    assert all(layer.native for layer in model.modules() if isinstance(layer, QuantLinear))
    assert relative_error(model(IDS).logits, want) < 1e-2


@each_type
def test_saving_and_converting_keep_the_bytes(load, tmp_path, qtype):
    make(path := tmp_path / "model.gguf", qtype)
    load(path).save_pretrained(tmp_path / "saved")
    assert_packed(MllamaPipeline.from_pretrained(tmp_path / "saved").model, qtype)
    assert_packed(load(convert_checkpoint(path, tmp_path / "converted.gguf")).model, qtype)


@each_type
def test_a_scale_beside_a_matrix_is_never_ignored(load, tmp_path, qtype):
    make(path := tmp_path / "model.gguf", qtype, **{"blk.1.ffn_down.scale": np.float32([0.5])})
    with pytest.raises(GGUFError, match=r"blk\.1\.ffn_down\.scale"):
        load(path)
