"""The encoders that are transformers' own classes, against the dense ones."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from gguf import GGMLQuantizationType as Q
from peft import LoraConfig

from mllama_gguf import GGUFError, load_model, load_text_encoder
from mllama_gguf.loaders import StoredTensor
from support import relative_error
from support.encoders import FAMILIES, write_encoder, write_t5
from support.files import arrays, rewrite

IDS = torch.randint(3, 70, (2, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) < torch.tensor([[12], [7]])).long()


def load(file, **options):
    return load_text_encoder(file, **{"device": "cpu", "kernels": "torch"} | options)[0]


def states(model):
    return torch.stack(model(input_ids=IDS, attention_mask=MASK, output_hidden_states=True).hidden_states)


def assert_same(got, want):
    torch.testing.assert_close(states(got), states(want), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_state_equals_transformers_and_the_matrices_stay_packed(made, family):
    file, dense = made(family)
    encoder = load(file)
    assert_same(encoder, dense)
    assert_same(copy.deepcopy(encoder), dense)
    assert torch.equal(encoder(IDS, MASK)[0], states(encoder)[-1])
    assert relative_error(states(load(file, kernels="auto")), states(dense)) < 0.05
    matrices = {name: each for name, each in encoder.named_parameters() if each.ndim == 2 and "relative" not in name}
    assert {each.dtype for each in matrices.values()} == {torch.uint8}
    assert not any("lm_head" in name for name in matrices)
    with pytest.raises(TypeError, match="only hidden states"):
        encoder.generate(IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_at_loading_or_later(made, family):
    file, dense = made(family)
    for encoder in (load(file, dtype=torch.bfloat16), load(file).to(torch.bfloat16)):
        assert encoder.dtype == (got := states(encoder)).dtype == torch.bfloat16
        assert relative_error(got, states(dense)) < 0.05


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_a_file_in_float32(family, tmp_path):
    dense = write_encoder(tmp_path / "f32.gguf", family, qtype=Q.F32)
    assert_same(load(tmp_path / "f32.gguf"), dense)


def test_t5_in_float16_survives_what_wo_makes_too_large_for_it(made, tmp_path):
    name = "enc.blk.0.ffn_down.weight"
    large = (torch.randn(64, 96) * 1e4).half().numpy()
    file = rewrite(made("t5")[0], tmp_path / "large.gguf", tensors={name: large})
    assert states(load(file)).abs().max() > 65504
    for encoder in (load(file, dtype=torch.float16), load(file).half()):
        assert encoder.dtype == (got := encoder(IDS)[0]).dtype == torch.float16
        assert relative_error(got, load(file)(IDS)[0]) < 0.01


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_gemma_in_float16_survives_a_stream_and_a_product_too_large_for_it(made, family, tmp_path):
    dense, generator = copy.deepcopy(made(family)[1]), torch.Generator().manual_seed(0)
    layer, large = dense.model.layers[0], {"blk.0.post_ffw_norm.weight": torch.full((64,), 5e4).numpy()}
    layer.post_feedforward_layernorm.weight.fill_(5e4 - 1)
    for part in "gate", "up":
        weight = getattr(layer.mlp, f"{part}_proj").weight.copy_((torch.randn(96, 64, generator=generator) * 60).half())
        large[f"blk.0.ffn_{part}.weight"] = weight.half().numpy()
    file, want, logits = rewrite(made(family)[0], tmp_path / "large.gguf", tensors=large), states(dense), dense(IDS)[0]
    assert want.abs().max() > 65504
    assert not dense.half()(IDS)[0].isfinite().all()
    for encoder in load(file, dtype=torch.float16), load(file).half():
        assert encoder(IDS)[0].dtype == torch.float16
        assert max(map(relative_error, states(encoder), want)) < 0.01
    options = {"device": "cpu", "kernels": "torch"}
    for model in load_model(file, dtype=torch.float16, **options)[0], load_model(file, **options)[0].to(torch.float16):
        assert relative_error(model(IDS).logits, logits) < 0.01
        assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


def test_the_decoder_of_a_whole_t5_is_left_out(tmp_path):
    dense = write_t5(tmp_path / "t5.gguf", architecture="t5")
    extra = dict.fromkeys(["dec.blk.0.attn_q.weight", "output.weight"], torch.ones(64, 64).numpy())
    assert_same(load(rewrite(tmp_path / "t5.gguf", tmp_path / "whole.gguf", tensors=extra)), dense)


@pytest.mark.parametrize("family", FAMILIES)
def test_saving_and_loading_again(made, family, tmp_path):
    encoder = load(made(family)[0])
    encoder.save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.gguf")
    assert file.stat().st_size < 1.1 * made(family)[0].stat().st_size
    for other in (type(encoder).from_pretrained(tmp_path, device="cpu", kernels="torch"), load(file), load(tmp_path)):
        assert type(other) is type(encoder)
        assert torch.equal(states(other), states(encoder))


def test_a_saved_encoder_has_a_version_and_a_class(made, tmp_path):
    load(made("t5")[0]).save_pretrained(tmp_path / "saved")
    (file,) = (tmp_path / "saved").glob("*.gguf")
    with pytest.raises(GGUFError, match="saved in format 2"):
        load(rewrite(file, tmp_path / "later.gguf", {"mllama-gguf.encoder_version": 2}))
    with pytest.raises(GGUFError, match="not a Qwen3TextEncoder"):
        type(load(made("qwen3")[0])).from_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["sequential", "leaf_level", "block_level"])
def test_offloading(made, family, kind, tmp_path):
    encoder, cpu = load(made(family)[0]), torch.device("cpu")
    if kind == "sequential":
        cpu_offload(encoder, cpu)
    else:
        # To the disk, so that the weights really leave.
        apply_group_offloading(encoder, cpu, cpu, kind, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    for _ in range(2):
        assert_same(encoder, made(family)[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora(made, family, tmp_path):
    encoder, dense = load(made(family)[0]), copy.deepcopy(made(family)[1])
    targets = ["q", "wi_0", "wo"] if family.endswith("t5") else ["q_proj", "down_proj", "embed_tokens"]
    dense = dense.model if family.startswith("gemma") else dense
    for model in (encoder, dense):
        model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    encoder.load_state_dict({name: each for name, each in dense.state_dict().items() if "lora_" in name}, strict=False)
    assert_same(encoder, dense)
    assert relative_error(states(encoder).detach(), states(made(family)[1])) > 0.01
    with pytest.raises(ValueError, match="adapter"):
        encoder.save_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiling_whole(made, family, dynamo):
    encoder = load(made(family)[0], kernels="auto")
    assert_same(torch.compile(encoder, fullgraph=True, backend="aot_eager"), encoder)


def test_qwen2_vl_refuses_images(made):
    with pytest.raises(ValueError, match="no vision tower"):
        load(made("qwen2vl")[0])(IDS, pixel_values=torch.ones(4, 1176))


ONES = torch.ones(64).numpy()


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "cause"),
    [
        ("t5", {"general.architecture": "bert"}, {}, "'bert', and a text encoder needs 'llama' or 't5encoder'"),
        ("t5", {}, {"enc.blk.1.ffn_gate.weight": None}, "enc.blk.1.ffn_gate.weight is missing"),
        ("t5", {}, {"token_embd.weight": None}, "token_embd.weight is missing"),
        ("t5", {}, {"enc.blk.2.attn_norm.weight": ONES}, "enc.blk.2.attn_norm.weight has no place"),
        ("t5", {"t5encoder.feed_forward_length": 128}, {}, r"ffn_gate.weight has the shape \(96, 64\)"),
        ("t5", {"tokenizer.ggml.model": "gpt2"}, {}, "the tokenizer is 'gpt2'"),
        ("t5", {"tokenizer.ggml.scores": [0.0]}, {}, "1 scores"),
        ("t5", {"tokenizer.ggml.precompiled_charsmap": [255] * 9}, {}, "charsmap is damaged"),
        ("qwen3", {"qwen3.rope.scaling.type": "yarn"}, {}, "'yarn' is not supported"),
        ("qwen3", {"qwen3.attention.head_count_kv": 3}, {}, "3 key heads do not fit"),
        ("qwen3", {"tokenizer.ggml.padding_token_id": 9999}, {}, "outside the vocabulary"),
        ("qwen2vl", {"qwen2vl.rope.dimension_sections": [1, 1, 1, 0]}, {}, "rope sections"),
        ("gemma2", {}, {"blk.0.attn_q_norm.weight": ONES}, "blk.0.attn_q_norm.weight has no place"),
        ("gemma3", {"gemma3.embedding_length": None}, {}, "gemma3.embedding_length is missing"),
    ],
)
def test_a_bad_file_is_refused_before_any_weight_is_read(made, tmp_path, monkeypatch, family, keys, tensors, cause):
    assert all(name in arrays(made(family)[0]) for name, value in tensors.items() if value is None)
    file = rewrite(made(family)[0], tmp_path / "bad.gguf", keys, tensors)
    for name in ("packed", "floats"):
        monkeypatch.delattr(StoredTensor, name)
    with pytest.raises(GGUFError, match=cause):
        load(file)


@pytest.mark.parametrize(
    "options",
    [
        {"device_map": "auto"},
        {"device_map": {"blk": "cpu"}},
        {"max_memory": {"cpu": "1GB"}},
        {"layout": "two-files"},
        {"vision_precision": "full"},
    ],
)
def test_keywords_that_do_not_apply_are_named(made, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        load_text_encoder(made("t5")[0], **options)


def test_a_device_map_of_one_device(made):
    assert_same(load(made("t5")[0], device=None, device_map={"": "cpu"}, disable_mmap=True), made("t5")[1])
