"""`precision=`: a vision tower and long prompts in int8, against transformers' dense models."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers import MllamaVisionConfig, SiglipVisionConfig
from transformers.models.mllama.modeling_mllama import MllamaVisionEncoderLayer
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from mllama_gguf import load_model, load_text_encoder
from mllama_gguf.packing.attention import use_attention
from mllama_gguf.quant import QuantLinear, int8
from mllama_gguf.transformers import precision
from support import Operators, llama, relative_error, smolvlm, tiny

pytestmark = pytest.mark.skipif(not int8.is_available(), reason="needs AVX2 or NEON dot products")
SIZE = 192  # 576 patches.


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    """A text file with its projector beside it, and the dense tower."""
    folder = tmp_path_factory.mktemp("vlm")
    torch.manual_seed(0)
    dense = smolvlm.make(folder / "m.gguf", folder / "mmproj-m.gguf", width=128, image_size=SIZE)
    return folder / "m.gguf", dense.model.vision_model


def tower_of(file, **options):
    return load_model(file, device="cpu", **options)[0].model.vision_model


def tiles():
    """The second has padding."""
    visible = torch.ones(2, SIZE // 8, SIZE // 8, dtype=torch.bool)
    visible[1, 10:] = False
    return torch.randn(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0)), visible


@torch.no_grad()
def features(tower, **options):
    pixels, visible = tiles()
    with Operators() as called:
        return tower(pixels.to(tower.dtype), visible, **options).last_hidden_state, called


@pytest.fixture(scope="module")
def bound(vlm):
    """Twice the error of bfloat16, as for MLlama's tower."""
    return 2 * relative_error(features(copy.deepcopy(vlm[1]).bfloat16())[0], features(vlm[1])[0])


def test_a_tower_is_in_int8_whatever_its_types(vlm, bound):
    got, called = features(tower_of(vlm[0]))
    assert called == {"expand": 1, "int8_linear": 2 * 2 * 3, "scaled_dot_product_attention": 2 * 2}
    assert relative_error(got, features(vlm[1])[0]) < bound


@pytest.mark.parametrize("options", [{"precision": "full"}, {"precision": "int8", "kernels": "torch"}], ids=str)
def test_full_precision_rounds_nothing(vlm, options):
    got, called = features(tower_of(vlm[0], **options))
    assert set(called) <= {"expand", "linear"}
    assert relative_error(got, features(vlm[1])[0]) < 1e-5


def test_hooks_and_other_attention_get_each_part_in_int8_by_itself(vlm, bound):
    hooked, seen, want = tower_of(vlm[0]), [], features(vlm[1])[0]
    hooked.encoder.layers[0].mlp.fc1.register_forward_hook(lambda *_: seen.append(1))
    for tower, unfused in (hooked, 1), (tower_of(vlm[0], attn_implementation="eager"), 2):
        got, called = features(tower)
        assert called["layer_linear"] == 6 * unfused
        assert relative_error(got, want) < bound
    assert seen == [1]


def test_asking_for_hidden_states_leaves_the_layers_fused(vlm):
    tower = tower_of(vlm[0])
    assert features(tower, output_hidden_states=True)[1] == features(tower)[1] == features(tower_of(vlm[0]))[1]


def test_a_dequantized_model_is_transformers_own(vlm):
    model = load_model(vlm[0], device="cpu")[0].dequantize()
    got, called = features(model.model.vision_model)
    assert not called
    assert relative_error(got, features(vlm[1])[0]) < 1e-5


def test_a_fused_layer_still_takes_gradient_checkpointing(vlm):
    (tower := tower_of(vlm[0]).train()).gradient_checkpointing_enable()
    layer, seen = tower.encoder.layers[0], []
    layer.layer_norm1.register_forward_hook(lambda *_: seen.append(1))
    layer(torch.randn(1, 256, 128, requires_grad=True), None).sum().backward()
    assert seen == [1, 1]


def test_a_lora_joins_the_fused_layers_and_trains_beside_them(vlm, bound):
    fast, full = (load_model(vlm[0], device="cpu", precision=each)[0] for each in ("auto", "full"))
    for model in fast, full:
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=4, target_modules=r".*vision_model.*(k_proj|fc2)", init_lora_weights=False))
    (got, called), (want, _) = (features(model.model.vision_model.eval()) for model in (fast, full))
    assert called["int8_linear"] == 12
    assert relative_error(got, want) < bound < relative_error(features(vlm[1])[0], want) / 4
    fast.model.vision_model(*tiles()).last_hidden_state[..., 0].sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in fast.parameters() if weight.requires_grad)


@torch.no_grad()
def test_a_tower_compiles_whole_with_the_same_bits(vlm, dynamo):
    encoder, x = tower_of(vlm[0]).encoder, torch.randn(2, 256, 128)
    compiled = torch.compile(encoder, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x).last_hidden_state, encoder(x).last_hidden_state)


@torch.no_grad()
def test_a_layer_exports_for_any_batch(vlm):
    layer, x = tower_of(vlm[0]).encoder.layers[0], torch.randn(3, 256, 128)
    program = torch.export.export(layer, (x[:2], None), dynamic_shapes=({0: torch.export.Dim("batch")}, None))
    assert torch.equal(program.module()(x, None), layer(x, None))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["siglip", "mllama", "gated mllama"])
def test_the_other_towers_layers_equal_their_own_forward(kind):
    sizes = {"hidden_size": 128, "intermediate_size": 200, "attn_implementation": "sdpa"}
    if kind == "siglip":
        layer = SiglipEncoderLayer(SiglipVisionConfig(num_attention_heads=4, **sizes))
    else:
        layer = MllamaVisionEncoderLayer(MllamaVisionConfig(attention_heads=4, **sizes), is_gated="gated" in kind)
    for weight in layer.parameters():
        weight.normal_(std=0.1 if weight.ndim == 2 else 1)
    for path, linear in list(layer.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer.set_submodule(path, QuantLinear(linear.weight.half().view(torch.uint8), 1, linear.bias))
    use_attention(layer.self_attn, "auto", "auto")
    x, mask = torch.randn(1, 300, 128), torch.randn(1, 1, 1, 300)
    want = layer(x, mask)
    precision.FusedLayer.mix_into(layer)
    with Operators() as called:
        got = layer(x, mask)
    assert called["int8_linear"] == 3
    assert relative_error(got - x, want - x) < 0.03


def test_a_prompt_attends_on_the_kernels_under_sdpas_own_name():
    fast, full = (load_model(tiny.F16, device="cpu", precision=each)[0] for each in ("auto", "full"))
    with torch.no_grad(), Operators() as called:
        got, want = (model(torch.arange(70)[None]).logits for model in (fast, full))
        fast(torch.tensor([[5]]))
    text = fast.config.text_config
    assert called["scaled_dot_product_attention"] == text.num_hidden_layers - len(text.cross_attention_layers)
    assert text._attn_implementation == "sdpa"
    assert relative_error(got, want) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("load", [load_model, load_text_encoder])
def test_only_int8_rounds_a_float_decoder_and_only_a_long_prompt(tmp_path, load):
    keys = llama.vocabulary_keys() | {"llama.context_length": 512}
    llama.make(file := tmp_path / "m.gguf", keys, hidden_size=192, intermediate_size=128, num_key_value_heads=6)
    ids = torch.randint(200, (1, 100))
    results = {}
    for each in "auto", "full", "int8":
        model = load(file, device="cpu", precision=each)[0]
        with Operators() as called:
            results[each] = model(ids)[0]
            model(ids[:, :20])
        assert called["layer_linear"] == (14 if each == "int8" else 0)
    assert relative_error(results["auto"], results["full"]) < 1e-5
    assert relative_error(results["int8"], results["full"]) < 0.1
