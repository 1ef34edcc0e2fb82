"""`precision=`: an image's matmuls and attention in int8, against the same model on plain operators."""

import copy
import inspect
import io

import pytest
import torch
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from gguf import GGMLQuantizationType as Q
from peft import LoraConfig

from mllama_gguf import load_transformer, make_compilable
from mllama_gguf.quant import int8
from support import Operators, diffusion, relative_error
from support.diffusion import error

pytestmark = pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    types = Q.Q4_K, Q.Q6_K, Q.Q8_0
    return {qtype: diffusion.make("flux", tmp_path_factory.mktemp("flux"), types=[qtype]) for qtype in types}


def load(file, **options):
    return load_transformer(file, config=file.parent, **options)


def image(side=46, **options):
    return diffusion.inputs("flux", height=side, width=side, **options)


def int8_calls(model, given, monkeypatch):
    """Of matmuls, and of attention."""
    with monkeypatch.context() as patch:
        calls, run = [], int8.library.run
        patch.setattr(int8.library, "run", lambda name, argument: calls.append(name) or run(name, argument))
        model(**given)
    return calls.count("mllama_int8_linear"), calls.count("mllama_int8_attention")


@pytest.mark.parametrize(
    ("qtype", "options", "side", "calls"),
    [
        (Q.Q4_K, {}, 46, (11, 2)),
        (Q.Q6_K, {}, 46, (11, 2)),
        (Q.Q8_0, {}, 46, (0, 0)),
        (Q.Q8_0, {"precision": "int8"}, 46, (11, 2)),
        (Q.Q4_K, {"precision": "int8"}, 8, (0, 0)),
        (Q.Q4_K, {"precision": "full"}, 46, (0, 0)),
        (Q.Q4_K, {"precision": "int8", "kernels": "torch"}, 46, (0, 0)),
    ],
)
def test_int8_goes_by_the_type_and_the_tokens(files, monkeypatch, qtype, options, side, calls):
    model = load(files[qtype], **options)
    assert int8_calls(model, image(side), monkeypatch) == calls
    assert error(model, load(files[qtype], kernels="torch"), image(side)) < diffusion.TOLERANCE


def test_it_is_closer_than_bfloat16(files):
    exact, narrow = (load(files[Q.Q4_K], kernels="torch", dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    in_bfloat16 = relative_error(narrow(**image(dtype=torch.bfloat16)).sample, exact(**image()).sample)
    assert error(load(files[Q.Q4_K]), exact, image()) < in_bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_models_have_it_too(files, monkeypatch, dtype):
    model, given = load(files[Q.Q4_K], dtype=dtype), image(dtype=dtype)
    assert int8_calls(model, given, monkeypatch) == (11, 2)
    assert error(model, load(files[Q.Q4_K], dtype=dtype, precision="full"), given) < 2 * torch.finfo(dtype).eps + 1e-3


def test_make_compilable_sets_it_again_and_full_leaves_attention_to_torch(files, monkeypatch):
    model = make_compilable(diffusion.load("flux", files[Q.Q4_K]))
    assert int8_calls(model, image(), monkeypatch) == (11, 2)
    with Operators() as called:
        make_compilable(model, precision="full")(**image())
    assert set(called) == {"linear"}
    assert int8_calls(make_compilable(model, "torch"), image(), monkeypatch) == (0, 0)
    assert int8_calls(make_compilable(model), image(), monkeypatch) == (11, 2)


def test_other_processors_fused_projections_and_copies_keep_it(files, monkeypatch):
    model = make_compilable(diffusion.load("flux", files[Q.Q4_K]))
    model.set_attn_processor(FluxAttnProcessor())
    torch.save(model, stream := io.BytesIO())
    for same in copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False):
        assert error(same, model, image()) == 0
    model.fuse_qkv_projections()
    assert int8_calls(model, image(), monkeypatch) == (7, 2)


def test_an_image_has_the_same_bits_beside_another(files):
    model, both = load(files[Q.Q4_K]), image(batch=2)
    block, hidden = model.single_transformer_blocks[0].attn, torch.randn(2, len(both["img_ids"]), diffusion.WIDTH)
    assert torch.equal(block(hidden)[1:], block(hidden[1:]))


def test_a_lora_applies_and_trains_as_in_full_precision(files, monkeypatch):
    fast, full, gradients = load(files[Q.Q4_K]), load(files[Q.Q4_K], precision="full"), []
    for model in fast, full:
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v"], init_lora_weights=False))
        with torch.enable_grad():
            model(**image()).sample.square().mean().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert int8_calls(fast, image(), monkeypatch) == (11, 2)
    assert error(fast, full, image()) < min(diffusion.TOLERANCE, error(load(files[Q.Q4_K]), full, image()) / 4)
    assert relative_error(*gradients) < 0.03


@pytest.mark.parametrize("whole", [True, False])
def test_one_graph_serves_small_images_and_large(files, monkeypatch, whole):
    eager, model, graphs = load(files[Q.Q4_K]), load(files[Q.Q4_K]), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True, "dynamic": True}
    (model.compile if whole else model.compile_repeated_blocks)(**options)
    for side in 14, 46:
        assert error(model, eager, image(side)) < 1e-5
    assert int8_calls(model, image(), monkeypatch) == (11, 2)
    assert len(graphs) == (1 if whole else 2)


def test_blocks_of_one_kind_share_a_graph(tmp_path, dynamo):
    model = load(diffusion.make("flux", tmp_path, types=[Q.Q4_K], num_single_layers=6))
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    model(**image())
    assert dynamo() == 3  # The first single block's input has other strides than the rest's.


def test_a_patched_class_and_its_signature_are_seen(files, monkeypatch):
    model, seen, stock = load(files[Q.Q4_K]), [], FluxAttention.forward
    assert inspect.signature(type(model.transformer_blocks[0].attn).forward) == inspect.signature(stock)
    monkeypatch.setattr(FluxAttention, "forward", lambda *args, **kwargs: seen.append(1) or stock(*args, **kwargs))
    assert int8_calls(model, image(), monkeypatch) == (11, 2)
    assert seen == [1, 1]


def test_another_mode_or_back_end_gets_the_attention_that_it_asked_for(files, monkeypatch):
    """Perturbed attention guidance uses that mode."""
    fast, full = (load(files[Q.Q4_K], precision=each) for each in ("auto", "full"))
    plain = full(**image()).sample
    with AttentionScoreSkipFunctionMode():
        assert error(fast, full, image()) < relative_error(full(**image()).sample, plain) / 10
    with torch.device("cpu"):
        assert int8_calls(fast, image(), monkeypatch) == (11, 2)
    fast.set_attention_backend("_native_math")
    assert int8_calls(fast, image(), monkeypatch) == (11, 0)


def test_a_dequantized_model_uses_no_kernel(files):
    (model := load(files[Q.Q4_K])).dequantize()
    with Operators() as called:
        model(**image())
    assert not called


def test_an_unknown_precision_is_refused_before_the_file_is_opened(files):
    with pytest.raises(ValueError, match="precision must be 'auto', 'full' or 'int8', got 'fp8'"):
        load_transformer("no such file", precision="fp8")
    with pytest.raises(ValueError, match="precision must be"):
        make_compilable(load(files[Q.Q4_K]), precision="fp8")
