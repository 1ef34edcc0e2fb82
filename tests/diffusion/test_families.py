"""A small model of each family that diffusers loads from single files, against the dense one."""

import diffusers
import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from packaging.version import Version

from mllama_gguf import load_transformer
from mllama_gguf.quant import QuantLinear
from support import relative_error
from support.families import FAMILIES
from support.transformer_files import config_of, dense, output, write_model

TOLERANCE = 1e-4
COMMON = [f"{name}Transformer2DModel" for name in ("Flux", "Lumina2", "SD3")] + ["WanTransformer3DModel"]


def loaded(name, path, **options):
    return load_transformer(path, config=config_of(name), **{"device": "cpu", "kernels": "torch"} | options)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.skipif(Version(diffusers.__version__).release[:2] > (0, 44), reason="it lists the families of 0.44")
def test_every_family_is_here():
    assert {name for name in SINGLE_FILE_LOADABLE_CLASSES if "Transformer" in name} <= FAMILIES.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_under_each_naming_it_stays_packed_and_equals_the_dense_model(name, tmp_path):
    reference = dense(name)
    want, state, original = output(reference, name), reference.state_dict(), FAMILIES[name].original
    files = [write_model(tmp_path / "theirs.gguf", state)]
    files.append(write_model(tmp_path / "original.gguf", original(dict(state)) if original else state, comfy=True))
    for file in files:
        model = loaded(name, file)
        assert isinstance(model, getattr(diffusers, name))
        assert model.dtype == torch.float32
        assert relative_error(output(model, name), want) < TOLERANCE
        kinds = [type(layer) for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        assert sum(issubclass(kind, QuantLinear) for kind in kinds) > 0.7 * len(kinds)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_compiles_whole_offloads_and_saves(name, tmp_path, monkeypatch):
    torch.compiler.reset()
    if name.startswith("Mochi"):  # Only its converter needs all 48.
        monkeypatch.setitem(FAMILIES[name].config, "num_layers", 2)
    reference = dense(name)
    want, model = output(reference, name), loaded(name, write_model(tmp_path / "a.gguf", reference.state_dict()))
    model.save_pretrained(tmp_path / "saved")
    # The CPU kernels are one operator a layer, which traces several times sooner than plain dequantization.
    quick = load_transformer(tmp_path / "saved", device="cpu")
    compiled = torch.compile(quick, fullgraph=True, backend="eager")
    assert relative_error(output(compiled, name), output(quick, name)) < 1e-5
    if name.startswith(("FluxT", "Lumina2")):
        assert relative_error(output(torch.compile(model, fullgraph=True, backend="eager"), name), want) < TOLERANCE
    again = type(model).from_pretrained(tmp_path / "saved", device="cpu", kernels="torch")
    assert relative_error(output(again, name), want) < TOLERANCE
    assert relative_error(output(cpu_offload(again, "cpu"), name), want) < TOLERANCE


@pytest.mark.parametrize("name", COMMON)
def test_repeated_blocks_group_offload_lora_and_bfloat16(name, tmp_path, dynamo):
    reference = dense(name)
    file, plain = write_model(tmp_path / "a.gguf", reference.state_dict()), output(reference, name)
    model, grouped = loaded(name, file), loaded(name, file)
    grouped.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    assert relative_error(output(grouped, name), plain) < TOLERANCE

    for each in reference, model:
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    want = output(reference, name)
    assert relative_error(output(model, name), want) < TOLERANCE < relative_error(plain, want) / 10
    with pytest.raises(ValueError, match="has an adapter"):
        model.save_pretrained(tmp_path / "saved")

    (quick := loaded(name, file, kernels="auto")).compile_repeated_blocks(fullgraph=True, backend="eager")
    assert relative_error(output(quick, name), plain) < 0.05
    assert dynamo()

    narrow, inputs = loaded(name, file, dtype=torch.bfloat16), FAMILIES[name].inputs()
    inputs |= {key: each.bfloat16() for key, each in inputs.items() if "hidden_states" in key or "pooled" in key}
    assert narrow.dtype == torch.bfloat16
    assert relative_error(narrow(**inputs)[0].flatten(), plain) < 0.05
