"""LoRAs in the fused operators, against peft's own layers."""

import warnings
from unittest import mock

import peft
import pytest
import torch

from mllama_gguf.mllama import planner
from mllama_gguf.quant import decoder
from support import adapters, llama, logits_of_each_step, noise_for, relative_error, threads, tiny
from support.plans import steps_of

pytestmark = pytest.mark.filterwarnings("error:.*module by module", "ignore:Already found a `peft_config`")

IMAGE = noise_for(1, 1)
MATRICES = r"blk\.\d+\.(attn_(q|k|v|output)|cross_attn_[qo]_proj|ffn_(gate|up|down))"


def adapt(pipe, name="a", **settings):
    """Add a random adapter through peft, and return the layers that have one."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": MATRICES} | settings)
    peft.inject_adapter_in_model(config, pipe.model, name)
    for path, weight in pipe.model.eval().requires_grad_(False).named_parameters():
        if f"lora_B.{name}." in path:
            weight.normal_(std=0.1)
    return [module for module in pipe.model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


def by_modules(pipe, *request):
    pipe.reset()
    with mock.patch.object(planner, "_fuses_on_cpu", return_value=False):
        return logits_of_each_step(pipe, *request)


def test_odd_sizes_and_two_adapters_equal_peft(each_build, load, tmp_path):
    llama.make(
        tmp_path / "odd.gguf", hidden_size=42, intermediate_size=75, num_attention_heads=3, num_key_value_heads=1
    )
    pipe, prompts = load(tmp_path / "odd.gguf"), ["Hi", "x" * 70]
    adapt(pipe, rank_pattern={"attn_q": 1, "ffn_up": 19, "ffn_down": 32}, use_rslora=True)
    for layer in adapt(pipe, "b", r=7, target_modules=["attn_k", "ffn_down"]):
        layer.set_adapter(["b", "a"])
    assert relative_error(logits_of_each_step(pipe, prompts, None), by_modules(pipe, prompts, None)) < 1e-5


def test_scales_and_switches_equal_peft(load):
    pipe = load()
    seen = [base := logits_of_each_step(pipe, "Hello", IMAGE)]
    layers = adapt(pipe, lora_dropout=0.5)
    for change in lambda layer: None, lambda layer: layer.set_scale("a", -0.5), lambda layer: layer.scale_layer(3):
        for layer in layers:
            change(layer)
        got = logits_of_each_step(pipe, "Hello", IMAGE)
        assert relative_error(got, by_modules(pipe, "Hello", IMAGE)) < 1e-5
        assert min(relative_error(got, each) for each in seen) > 0.01
        seen.append(got)
    for layer in layers:
        layer.enable_adapters(False)
    assert torch.equal(logits_of_each_step(pipe, "Hello", IMAGE), base)


def test_a_loaded_adapter_equals_plain_torch(load, tmp_path):
    adapters.make(tmp_path)
    got, want = load(), load(kernels="torch")
    for pipe in got, want:
        pipe.load_lora_weights(tmp_path, scale=0.7)
    assert relative_error(*(logits_of_each_step(pipe, "Hello", None) for pipe in (got, want))) < 2e-5


@pytest.mark.parametrize("file", [tiny.F16, tiny.Q4_K_M], ids=["F16", "Q4_K_M"])
def test_the_same_bits_in_any_batch_chunk_and_number_of_threads(load, file):
    pipe, prompts = load(file), [f"{'Hello ' * 3}{index}" for index in range(5)]
    adapt(pipe, r=20)
    with threads(1):
        alone = logits_of_each_step(pipe, prompts[-1], IMAGE)
    pipe.reset()
    with threads(3):  # All but the first find most of their prompt in the cache.
        assert torch.equal(logits_of_each_step(pipe, prompts, [IMAGE] * 5)[:, -1:], alone)


def test_an_adapter_outside_the_layers_says_that_it_can_change_the_rounding(load, tmp_path):
    adapters.make(tmp_path, target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="output layer.*batching can change the rounding"):
        load().load_lora_weights(tmp_path)


def hook(name):
    return lambda layer: layer.get_submodule(name).register_forward_hook(lambda _, __, out: 2 * out)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"lora_bias": True}, lambda layer: None),
        ({"lora_dropout": 1.0}, lambda layer: layer.train()),
        ({}, lambda layer: layer.lora_variant.update(a=mock.Mock(forward=lambda *_, result, **__: -result))),
        ({}, lambda layer: layer.merged_adapters.append("a")),
        ({}, lambda layer: [part.bfloat16() for part in (layer.lora_A, layer.lora_B)]),
        *(({}, hook(name)) for name in ("", "base_layer", "lora_A.a", "lora_B.a", "lora_dropout.a")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_whatever_else_peft_does_goes_through_the_modules(load, settings, change):
    pipe = load()
    change(*adapt(pipe, target_modules=r"blk\.2\.ffn_up", **settings))
    with pytest.warns(UserWarning, match="module by module"):
        assert relative_error(logits_of_each_step(pipe, "Hi", None), by_modules(pipe, "Hi", None)) < 1e-5


def test_a_gradient_takes_its_layer_and_all_later_ones_through_the_modules(load):
    pipe, x = load(), torch.zeros(1, 1, 64)
    adapt(pipe, target_modules=r"blk\.2\.ffn_up")[0].lora_B.requires_grad_()
    with torch.no_grad():
        assert {backend for backend, _ in steps_of(pipe.model, x)} == {"cpu"}
    with pytest.warns(UserWarning, match="module by module"):
        assert steps_of(pipe.model, x) == [
            ("cpu" if index < 2 else "modules", [index]) for index in range(len(pipe.model.blk))
        ]


@pytest.mark.parametrize(
    "operator", ["fused_decoder", pytest.param("adapted_self_attention_layers", marks=pytest.mark.slow)]
)
def test_it_traces_whole_and_follows_a_new_scale(load, dynamo, graphs, operator):
    pipe = load()
    if operator != "fused_decoder":  # The layers before it are then traced one by one.
        warnings.filterwarnings("ignore", "mllama_gguf is (decoding module by module|compiling each layer)")
        pipe.model.blk[4].register_forward_hook(lambda *_: None)
    layers, eager = adapt(pipe, target_modules=r"blk\.[01]\.ffn_up"), pipe.model
    compiled = torch.compile(eager, fullgraph=True)
    for scale in 1.0, 0.3, -2.0:
        for layer in layers:
            layer.set_scale("a", scale)
        results = []
        for pipe.model in eager, compiled:
            pipe.reset()
            results.append(logits_of_each_step(pipe, "Hi", None))
        assert relative_error(*results) < 1e-5
    called = {str(node.target) for graph in graphs for node in graph.graph.nodes}
    assert f"mllama_gguf.{operator}.default" in called


@pytest.fixture(scope="module")
def real_calls(load):
    adapt(pipe := load())
    names = "adapted_self_attention_layers", "adapted_cross_attention_layer"
    spies = {name: mock.Mock(wraps=getattr(decoder, name)) for name in names}
    with mock.patch.multiple(decoder, **spies):
        pipe("Hello", IMAGE, max_new_tokens=2, temperature=0)
    copy = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().nan_to_num(0, 0, 0), [spy.call_args.args for spy in spies.values()]
    )
    return dict(zip([getattr(decoder, name) for name in names], copy, strict=True))


def test_opcheck(real_calls):
    for operator, arguments in real_calls.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("place", "change"),
    [
        (-3, lambda loras: loras[:-1]),
        (-3, lambda loras: [loras[0][:, :-1], *loras[1:]]),
        (-3, lambda loras: [loras[0][:-1], *loras[1:]]),
        (-3, lambda loras: [loras[0][:0], loras[1][:, :0], *loras[2:]]),
        (-3, lambda loras: [*loras[:-1], loras[-1][:-1]]),
        (-3, lambda loras: [*loras[:-1], loras[-1].half()]),
        (-2, lambda targets: [*targets[:-1], 100]),
        (-2, lambda targets: [*targets[:-1], -1]),
        (-1, lambda scales: scales[:-1]),
    ],
)
def test_bad_loras_never_reach_native_code(real_calls, place, change):
    for operator, given in real_calls.items():
        arguments = list(given)
        arguments[place] = change(arguments[place])
        with pytest.raises(ValueError, match=r"LoRA.* must be"):
            operator(*arguments)
