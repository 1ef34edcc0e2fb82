"""A compiled model keeps few variants as its images, prompts and batches vary, and is static while they do not."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

from mllama_gguf import load_transformer
from support import relative_error
from support.families import FAMILIES
from support.sized_inputs import FORMS, Size, roomy_config, sized_inputs
from support.transformer_files import config_of, dense, write_model

FLUX, CHROMA, QWEN, Z_IMAGE = (f"{name}Transformer2DModel" for name in ("Flux", "Chroma", "QwenImage", "ZImage"))
WAN = "WanTransformer3DModel"
# One number at a time, and then all of them. Some are multiples of 32, to which Z-Image pads.
SIZES = [(1, 3, 6, 6, 9), (1, 3, 6, 6, 40), (1, 3, 8, 6, 40), (1, 3, 8, 4, 40), (1, 2, 8, 4, 40), (2, 2, 8, 4, 40)]
SIZES += [(3, 4, 5, 5, 32), (1, 1, 16, 7, 64), (4, 1, 8, 8, 5), (2, 5, 7, 12, 33), (3, 2, 9, 4, 66), (1, 1, 7, 7, 7)]


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(name, **settings):
        for key, value in (roomy_config(name) | settings).items():
            monkeypatch.setitem(FAMILIES[name].config, key, value)
        file = write_model(tmp_path / "a.gguf", dense(name).state_dict())
        return [load_transformer(file, config=config_of(name)) for _ in range(2)]

    return load


def flat(model, inputs):
    return torch.cat([part.flatten() for part in torch.utils._pytree.tree_leaves(model(**inputs))])


def follows(compiled, reference, inputs, tolerance=1e-5):
    assert relative_error(flat(compiled, inputs), flat(reference, inputs)) < tolerance


@pytest.mark.parametrize(
    ("name", "form", "variants"),
    [
        (FLUX, "blocks", 6),  # Three for each of two kinds.
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(CHROMA, "in place", 3), (WAN, "whole", 5), (Z_IMAGE, "whole", 4), (QWEN, "whole", 3)]
        ),
    ],
)
def test_variants_are_few(load, dynamo, name, form, variants):
    model, reference = load(name)
    model = FORMS[form](model, fullgraph=True, backend="eager")
    for size in SIZES:
        follows(model, reference, sized_inputs(name, Size(*size)))
    assert dynamo() == variants


@pytest.mark.slow
def test_mochi_at_any_size(load, dynamo):
    model, reference = load(name := "MochiTransformer3DModel")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for size in SIZES[:5]:
        follows(compiled, reference, sized_inputs(name, Size(*size)))
    assert dynamo() == 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"zero_cond_t": True}, {"use_layer3d_rope": True, "use_additional_t_cond": True}])
def test_qwen_image_with_a_reference_of_any_size(load, dynamo, settings):
    model, reference = load(QWEN, **settings)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for size in (Size(*size) for size in SIZES):
        inputs = sized_inputs(QWEN, size._replace(rows=size.rows + size.frames))
        inputs["img_shapes"] = [[(1, size.rows, size.columns), (1, size.frames, size.columns)]] * size.batch
        if "use_additional_t_cond" in settings:
            inputs["additional_t_cond"] = torch.zeros(size.batch, dtype=torch.long)
        follows(compiled, reference, inputs)
    assert dynamo() == 3


@pytest.mark.slow
@pytest.mark.parametrize("form", ["whole", "blocks"])
def test_qwen_image_21_with_its_cache(load, dynamo, form):
    model, reference = load(name := "QwenImage21Transformer2DModel")
    model = FORMS[form](model, fullgraph=True, backend="eager")
    for size in SIZES[5:7] + SIZES[8:11]:
        inputs, caches = sized_inputs(name, Size(*size)), (QwenImage21KVCache(1), QwenImage21KVCache(1))
        for mode in "extract", "cached":
            given = [inputs | {"kv_cache": cache, "kv_cache_mode": mode} for cache in caches]
            assert relative_error(*map(flat, (model, reference), given)) < 1e-5
    assert dynamo() == 4


@pytest.mark.slow
def test_z_image_with_images_of_several_sizes_and_with_a_hook(load, dynamo):
    (model, reference), inputs = load(Z_IMAGE), sized_inputs(Z_IMAGE, Size(2, 1, 8, 8, 33))
    inputs["x"][0] = inputs["x"][0][..., :6].clone()
    follows(torch.compile(model, fullgraph=True, backend="eager"), reference, inputs)
    model.register_forward_hook(lambda _, __, output: ([-image for image in output[0]],))
    compiled = torch.compile(model, backend="eager")
    assert relative_error(flat(compiled, inputs), -flat(reference, inputs)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "form"), [(None, "whole"), (False, "whole"), (False, "blocks")])
def test_the_first_size_is_static_and_no_setting_changes(load, dynamo, dynamic, form):
    def settings():
        return torch._dynamo.config.get_config_copy(), torch.compiler.config.get_config_copy()

    def backend(graph, examples):
        has_symbols.append(any(isinstance(each, torch.SymInt) for each in examples))
        return graph

    before, has_symbols, model = settings(), [], load(WAN)[0]
    model(**sized_inputs(WAN, Size(*SIZES[2])))  # An eager call does not count.
    compiled = FORMS[form](model, fullgraph=True, backend=backend, dynamic=dynamic)
    for size in SIZES[0], SIZES[0], SIZES[1]:
        compiled(**sized_inputs(WAN, Size(*size)))
    assert has_symbols == [False, dynamic is None]
    with pytest.raises(Exception, match=r"hidden_states|unknown"):
        compiled(unknown=torch.ones(1))
    assert settings() == before


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_model_inside_a_larger_graph(load, dynamo, form):
    model, reference = load(WAN)
    model = FORMS[form](model, fullgraph=True, backend="eager")
    step = torch.compile(lambda **inputs: model(**inputs), fullgraph=True, backend="eager")
    follows(step, reference, sized_inputs(WAN, Size(*SIZES[0])))
    assert dynamo() == 1


def test_a_copy_compiles_itself_and_a_model_is_freed_at_once(load, dynamo):
    model, inputs = load(WAN)[0], sized_inputs(WAN, Size(*SIZES[0]))
    other = copy.deepcopy(model)
    other.proj_out.bias.add_(1)
    gc.collect()
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()
    follows(torch.compile(other, fullgraph=True, backend="eager"), other, inputs)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, lambda model: pickle.loads(pickle.dumps(model))], ids=["shallow", "pickled"]
)
def test_any_other_copy_runs_itself_too(load, dynamo, duplicate):
    model, inputs = load(QWEN)[0], sized_inputs(QWEN, Size(*SIZES[0]))
    other, want = duplicate(model), flat(model, inputs)
    other._modules = other._modules | {"proj_out": torch.nn.Sequential(other.proj_out, torch.nn.Tanh())}
    del model
    assert relative_error(flat(other, inputs), want.tanh()) < 1e-5
    follows(torch.compile(other, fullgraph=True, backend="eager"), other, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, Z_IMAGE])
def test_a_forward_that_is_laid_over_the_class_runs(load, dynamo, monkeypatch, name):
    model, inputs = load(name)[0], sized_inputs(name, Size(*SIZES[0]))
    want, stock = flat(model, inputs), type(model).forward

    @functools.wraps(stock)
    def negated(*args, **kwargs):
        return torch.utils._pytree.tree_map(torch.neg, stock(*args, **kwargs))

    monkeypatch.setattr(type(model), "forward", negated)
    assert relative_error(flat(torch.compile(model, backend="eager"), inputs), -want) < 1e-5
