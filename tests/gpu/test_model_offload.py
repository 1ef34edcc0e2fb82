"""Model offloading returns packed weights to the file's map. Without a GPU, a move to "cpu:0" makes the copy."""

import os
import shutil
from pathlib import Path

import diffusers
import pytest
import torch

from mllama_gguf import load_transformer
from mllama_gguf.loaders.memory_map import mapped_files
from mllama_gguf.packing.mapped_files import files_of
from support import logits_of_each_step, relative_error, tiny
from support.flux import FLUX
from support.transformer_files import config_of, dense, write_model

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu:0")


def addresses(model):
    return {name: weight.data_ptr() for name, weight in model.named_parameters() if weight.dtype == torch.uint8}


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(tiny.Q4_K_M, tmp_path))


@pytest.fixture
def offloaded(load, file):
    pipe = load(file, kernels="torch")
    pipe.enable_model_cpu_offload(device=DEVICE)
    return pipe


def test_after_each_answer(load, offloaded):
    want, mapped = logits_of_each_step(load(tiny.Q4_K_M, kernels="torch"), "Hi", None), addresses(offloaded.model)
    for _ in range(2):
        assert not set(addresses(offloaded.model.to(DEVICE)).values()) & set(mapped.values())
        assert relative_error(logits_of_each_step(offloaded, "Hi", None).cpu(), want) < 1e-4
        assert addresses(offloaded.model) == mapped


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[-1, -1:].add_(1),
        lambda weight: weight.data.copy_(weight.flip(0)),
        lambda weight: weight.data.copy_(weight.roll(8, 1)),
        lambda weight: setattr(weight, "data", weight + 1),
        lambda weight: setattr(weight, "data", weight.data[1:]),
    ],
    ids=["one byte", "rows swapped", "columns swapped", "replaced", "cut"],
)
def test_a_changed_weight_is_copied(offloaded, change):
    mapped, weight = addresses(model := offloaded.model), model.output.weight
    model.to(DEVICE)
    change(weight)
    want = weight.to("cpu", copy=True)
    assert [name for name, at in addresses(model.to("cpu")).items() if at != mapped[name]] == ["output.weight"]
    assert torch.equal(weight, want)


def test_a_file_that_changed_meanwhile_is_not_read(offloaded, file):
    want = offloaded.model.output.weight.clone()
    offloaded.model.to(DEVICE)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    os.utime(file, (0, 0))
    assert not files_of(offloaded.model.to("cpu"))
    assert torch.equal(offloaded.model.output.weight, want)


def test_a_model_that_is_only_moved_lets_go_of_the_map(load, file):
    model = load(file).model
    (mapped,) = files_of(model)
    model.to(DEVICE)
    assert mapped not in mapped_files()


def test_in_a_diffusers_pipeline(tmp_path):
    class Pipeline(diffusers.DiffusionPipeline):
        model_cpu_offload_seq = "transformer"

        def __init__(self, transformer):
            self.register_modules(transformer=transformer)

    model = load_transformer(write_model(tmp_path / "flux.gguf", dense(FLUX).state_dict()), config=config_of(FLUX))
    pipe, mapped = Pipeline(model), addresses(model)
    pipe.enable_model_cpu_offload(device=DEVICE)
    assert addresses(model.to(DEVICE)) != mapped
    pipe.maybe_free_model_hooks()  # As each of diffusers' pipelines ends its call.
    assert addresses(model) == mapped
    assert {type(model.get_parameter(name)).__name__ for name in mapped} == {"GGUFParameter"}
