"""Whole models through the GPU's int8 matmul, against the same weights in floats."""

import pytest
import torch
from gguf import GGMLQuantizationType as Q
from peft import LoraConfig

from mllama_gguf import load_transformer, make_compilable
from mllama_gguf.quant import QuantLinear, gpu
from mllama_gguf.quant import int8 as on_cpu
from support import diffusion, relative_error, tiny

pytestmark = pytest.mark.filterwarnings("error:mllama_gguf('s| found)")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SIDE = 40  # It gives 400 tokens.


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return diffusion.make("flux", tmp_path_factory.mktemp("flux"), types=[Q.Q4_K, Q.Q6_K], gain=2)


@pytest.fixture
def rounded(int8, monkeypatch):
    """Counts the matrices of a model that have answered in int8. No tile is timed."""
    monkeypatch.setattr(int8.InInt8, "_timed_tile", lambda _, x, *rest: int8.tiles_for(x.device)[0])
    return lambda model: sum(map(gpu.has_used_int8, model.parameters()))


def flux(file, device=None, **options):
    """With a `device`, it takes the GPU's path even on a CPU."""
    model = load_transformer(file, config=file.parent, device=device or "cpu", **{"dtype": torch.float32} | options)
    for module in model.modules() if device else ():
        if isinstance(module, QuantLinear):
            module.native = False
    return model


def step(model, side=SIDE):
    given = diffusion.inputs("flux", height=side, width=side)
    return model(**{name: each.to(model.device, model.dtype) for name, each in given.items()}).sample.float().cpu()


def with_lora(model):
    torch.manual_seed(1)
    model.add_adapter(LoraConfig(r=4, lora_alpha=64, target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
    return model


@pytest.fixture(scope="module")
def on_the_cpu(file):
    """The dense model's step, and the error of the CPU's int8 matmuls."""
    with torch.no_grad():
        want = step(flux(file, kernels="torch"))
        return want, relative_error(step(flux(file)), want) if on_cpu.is_available() else None


def test_flux_is_as_close_to_the_dense_model_as_on_a_cpu(file, on_the_cpu, device, rounded):
    (want, theirs), model = on_the_cpu, flux(file, device)
    error = relative_error(step(model), want)
    assert rounded(model) == 11
    assert 1e-3 < error < (1.1 * theirs if theirs else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=needs_a_gpu)])
def test_compiled_and_with_a_lora(file, device, rounded, dynamo, mode):
    reference, model = with_lora(flux(file, kernels="torch")), with_lora(flux(file, device))
    model.load_state_dict({name: each for name, each in reference.state_dict().items() if "lora" in name}, strict=False)
    compiled = torch.compile(
        model, fullgraph=True, mode=mode, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    results, want = [step(compiled) for _ in range(3 if mode else 1)], step(reference)
    assert (rounded(model), dynamo()) == (11, 1)
    assert all(1e-3 < relative_error(each, want) < 0.04 for each in results)
    assert relative_error(step(flux(file, kernels="torch")), want) > 0.2


@needs_a_gpu
def test_a_change_of_precision_takes_effect(file, device, rounded):
    model, want = flux(file, device), step(flux(file, kernels="torch"))
    assert relative_error(step(model), want) > 1e-3
    assert relative_error(step(make_compilable(model, precision="full")), want) < 1e-4


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_and_offloaded(file, on_the_cpu, device, rounded, dtype):
    resident, offloaded = flux(file, device, dtype=dtype), flux(file, dtype=dtype)
    offloaded.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
    assert relative_error(got := step(resident), on_the_cpu[0]) < 0.06
    assert all(torch.equal(step(offloaded), got) for _ in range(2))
    assert (rounded(resident), rounded(offloaded)) == (11, 11)


@pytest.mark.parametrize("precision", ["auto", "full"])
def test_which_of_mllamas_matrices_may_use_int8(load, precision):
    model = load(tiny.Q4_K_M, vision_precision=precision).model
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    of_images = {
        name for name in layers if name.startswith(("v.blk", "v.global", "mm")) or name.endswith(("k_proj", "v_proj"))
    }
    wide = {name for name in of_images if min(layers[name].in_features, layers[name].out_features) >= 128}
    assert wide and {name for name, layer in layers.items() if layer.int8_tokens} == (
        wide if precision == "auto" else set()
    )
    assert not any(layer.int8_on_cpu for layer in layers.values())
