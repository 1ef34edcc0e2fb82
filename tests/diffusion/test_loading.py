"""`load_transformer`: recognising a file, its map, its configuration, and what does not fit."""

import copy
import json
import pickle
import sys

import diffusers
import gguf
import numpy as np
import psutil
import pytest
import torch
from accelerate import cpu_offload
from gguf import GGMLQuantizationType as Q

from mllama_gguf import GGUFError, load_transformer, make_compilable
from mllama_gguf.diffusion.families import recognize
from mllama_gguf.diffusion.key_converters import tensors_of
from mllama_gguf.diffusion.loader import CONFIG_KEY, checked_model
from mllama_gguf.loaders import FileOptions, StoredTensor, open_model
from mllama_gguf.quant import QuantLinear
from support import diffusion, relative_error, tiny
from support.blocks import random_matrix
from support.families import FAMILIES, PUBLISHED
from support.files import rewrite
from support.transformer_files import config_of, dense, output, write_hollow, write_model

FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"


@pytest.fixture(scope="module")
def flux():
    return dense(FLUX)


@pytest.fixture
def original(flux, tmp_path):
    return write_model(tmp_path / "flux.gguf", FAMILIES[FLUX].original(flux.state_dict()))


def load(source, config=None, **options):
    return load_transformer(source, config=config or config_of(FLUX), device="cpu", kernels="torch", **options)


def plain(value):
    return json.loads(json.dumps(value))


@pytest.mark.filterwarnings("ignore:.*has the same shapes")
@pytest.mark.parametrize("published", PUBLISHED)
def test_a_published_size_needs_no_config(published, tmp_path, monkeypatch):
    name, config = PUBLISHED[published]
    with torch.device("meta"):
        want = getattr(diffusers, name)(**config)
    state, original = want.state_dict(), FAMILIES[name].original
    for index, named in enumerate([state, original(dict(state))] if original else [state]):
        path = write_hollow(tmp_path / f"{index}.gguf", {key: tuple(each.shape) for key, each in named.items()})
        file = open_model(path, FileOptions())
        with torch.device("meta"):
            model, _ = checked_model(file, None)
        got, wanted = ({k: v for k, v in plain(each.config).items() if k[0] != "_"} for each in (model, want))
        wanted["out_channels"] = wanted.get("out_channels") or got.get("out_channels")  # None is as many as go in.
        assert (type(model).__name__, {"out_channels": None} | got) == (name, wanted)


def test_what_shapes_cannot_settle_is_asked_for(original, tmp_path):
    with pytest.raises(GGUFError, match=r"no published FluxTransformer2DModel.*width is \d+.*Pass config="):
        load_transformer(original)
    with pytest.raises(GGUFError, match=r"architecture is 'mllama'.*Pass config= or --config"):
        load_transformer(tiny.F16)
    name, config = PUBLISHED[next(key for key in PUBLISHED if "Qwen" in key)]
    with torch.device("meta"):
        shapes = {
            key: tuple(each.shape)
            for key, each in getattr(diffusers, name)(**config | {"num_layers": 1}).state_dict().items()
        }
    file = open_model(write_hollow(tmp_path / "qwen.gguf", shapes), FileOptions())
    with pytest.warns(UserWarning, match="Edit-2511 has the same shapes"):
        assert "zero_cond_t" not in recognize(file.metadata, tensors_of(file))
    marked = open_model(write_hollow(tmp_path / "edit.gguf", shapes | {"__index_timestep_zero__": (0,)}), FileOptions())
    assert checked_model(marked, None)[0].config.zero_cond_t


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_what_a_converter_must_copy_leaves_the_map(original):
    model = load(original)
    (mapped,) = (each.addr for each in psutil.Process().memory_maps(grouped=False) if each.path == str(original))
    start, end = (int(each, 16) for each in mapped.split("-"))
    layers = {path: each for path, each in model.named_modules() if isinstance(each, QuantLinear)}
    assert [path for path, each in layers.items() if not start <= each.weight.data_ptr() < end] == ["norm_out.linear"]
    assert len({each.weight.untyped_storage().data_ptr() for each in layers.values()}) == len(layers)


def test_without_a_map_the_pieces_of_a_matrix_share_one_copy(original):
    attention = load(original, disable_mmap=True).transformer_blocks[0].attn
    assert attention.to_k.weight.data_ptr() == attention.to_q.weight.data_ptr() + attention.to_q.weight.numel()


def test_a_control_lora_widens_an_f16_embedder(flux, tmp_path):
    (rows, columns), state = flux.x_embedder.weight.shape, flux.state_dict()
    file = write_model(
        tmp_path / "a.gguf", state, tensors={"x_embedder.weight": state["x_embedder.weight"].half().numpy()}
    )
    others = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = diffusers.FluxPipeline(transformer=load(file), **others)
    lora = {"A": torch.ones(2, columns * 2), "B": torch.ones(rows, 2)}
    pipe.load_lora_weights({f"transformer.x_embedder.lora_{name}.weight": each for name, each in lora.items()})
    assert pipe.transformer.config.in_channels == columns * 2


def test_a_convolution_that_is_folded_to_four_dimensions(tmp_path):
    reference = dense(WAN)
    folded = {"patch_embedding.weight": reference.patch_embedding.weight.flatten(0, 1).numpy()}
    model = load(write_model(tmp_path / "a.gguf", reference.state_dict(), tensors=folded), config_of(WAN))
    assert torch.equal(model.patch_embedding.weight, reference.patch_embedding.weight)


def test_every_form_of_config_and_source(flux, original, tmp_path, hub):
    flux.save_config(tmp_path / "pipeline" / "transformer")
    config = tmp_path / "pipeline" / "transformer" / "config.json"
    hub.add("org/flux", {"transformer/config.json": config})
    hub.add("org/flux-gguf", {"flux-Q8_0.gguf": original})
    want = output(flux, FLUX)
    for given in config, config.parent, tmp_path / "pipeline", "org/flux", flux.config | {"_class_name": FLUX}:
        assert relative_error(output(load(original, given), FLUX), want) < 1e-4
    model = load("org/flux-gguf:Q8_0", disable_mmap=True)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.dequantize():
        assert relative_error(output(each, FLUX), want) < 1e-4


def test_a_type_that_diffusers_refuses(tmp_path):
    name, (packed, values) = "transformer_blocks.0.attn.to_q", random_matrix(Q.IQ3_S, 256, 256)
    file = diffusion.make("flux", tmp_path, {f"{name}.weight": (packed.numpy(), Q.IQ3_S)})
    layer, x = load(file, tmp_path).get_submodule(name), torch.randn(2, 256)
    assert relative_error(layer(x), x @ values.T + layer.bias) < 1e-5


@pytest.mark.parametrize(
    ("keys", "tensors", "config", "message"),
    [
        ({}, {"double_blocks.0.img_mlp.0.bias": None}, {}, r"the tensor double_blocks\.0\.img_mlp\.0\.bias is missing"),
        ({}, {"extra.weight": np.ones(3, "f4")}, {}, "extra.weight has no place"),
        ({}, {}, {"joint_attention_dim": 7}, "context_embedder.weight has the shape .* implies"),
        ({}, {}, {"num_layers": 5}, r"transformer_blocks\.\d.* is missing, and \d+ more"),
        ({}, {}, config_of(WAN), "does not fit the WanTransformer3DModel"),
        ({}, {}, {"_class_name": "FluxPipeline"}, "no model of diffusers"),
        ({}, {}, {"num_layers": "two"}, "makes no FluxTransformer2DModel"),
        ({"comfy.gguf.orig_shape.img_in.weight": [3, 3]}, {}, {}, "orig_shape"),
    ],
)
def test_what_does_not_fit_is_named_before_a_weight_is_read(
    original, tmp_path, monkeypatch, keys, tensors, config, message
):
    file = rewrite(original, tmp_path / "bad.gguf", keys, tensors)
    for method in "packed", "floats":
        monkeypatch.setattr(StoredTensor, method, lambda _: pytest.fail("A weight was read."))
    with pytest.raises(GGUFError, match=message):
        load(file, config if config.get("_class_name") == WAN else config_of(FLUX) | config)


@pytest.mark.parametrize("setting", ["num_layers", "num_single_layers"])
def test_a_saved_configuration_that_is_far_too_deep_is_not_built(original, tmp_path, monkeypatch, setting):
    load(original).save_pretrained(tmp_path / "saved")
    keys = {CONFIG_KEY: json.dumps(config_of(FLUX) | {setting: 100_000})}
    file = rewrite(*(tmp_path / "saved").glob("*.gguf"), tmp_path / "deep.gguf", keys)
    built = []
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda layer: built.append(layer))
    with pytest.raises(GGUFError, match=r"deep.gguf: .*far more layers than the file's \d+ tensors"):
        load_transformer(file)
    assert len(built) < 2000


def test_saving_from_16_bits_keeps_the_files_values(flux, tmp_path):
    state, (packed, values) = flux.state_dict(), random_matrix(Q.Q8_0, *flux.x_embedder.weight.shape[:1], 32)
    want = {name: torch.randn(each.shape) for name, each in state.items() if each.ndim == 1 or "proj_out" in name}
    tensors = {name: each.numpy() for name, each in want.items()} | {"x_embedder.weight": (packed.numpy(), Q.Q8_0)}
    file, config = write_model(tmp_path / "a.gguf", state, tensors=tensors), config_of(FLUX) | {"in_channels": 32}
    config["out_channels"] = flux.out_channels
    narrow = pickle.loads(pickle.dumps(load(file, config, dtype=torch.bfloat16)))
    for index, model in enumerate([narrow, load(file, config).half()]):
        model.save_pretrained(folder := tmp_path / str(index))
        saved = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(*folder.glob("*.gguf")).tensors}
        assert all(torch.equal(saved[name], each) for name, each in (want | {"x_embedder.weight": values}).items())


def test_bad_keywords(original, tmp_path):
    for options, message in [
        ({"config": {"num_layers": 1}}, "needs a _class_name"),
        ({"config": tmp_path}, "with a diffusers model's config.json"),
        ({"layout": "two-files"}, "layout= does not apply"),
        ({"device_map": {"": "cpu", "proj_out": "disk"}}, "one device"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load_transformer(original, **options)


def test_diffusers_own_wan_offloads_once_it_is_compilable(tmp_path):
    reference = dense(WAN)
    reference.save_config(tmp_path)
    state = reference.state_dict()
    file = write_model(
        tmp_path / "wan.gguf", state, tensors={"patch_embedding.weight": state["patch_embedding.weight"].numpy()}
    )
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    model = diffusers.WanTransformer3DModel.from_single_file(
        str(file), config=str(tmp_path), quantization_config=settings
    )
    model = cpu_offload(make_compilable(model, "torch"), "cpu")
    assert relative_error(output(model, WAN), output(reference, WAN)) < diffusion.TOLERANCE
