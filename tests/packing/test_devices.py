"""The default device, and what people are told about theirs, on machines that are described to torch."""

import importlib.util
import re
import shutil
import sys
import warnings
from unittest import mock

import gguf
import pytest
import torch

import make_full_size
from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.engine.pool import Budget
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.engine_model import EngineModel
from mllama_gguf.mllama.names import file_name
from mllama_gguf.packing import device_map
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.quant import library
from support import logits, tiny

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    def describe(accelerator=None, gpus=(), built=CUDA_13, system="linux", nvidia=False, memory=10**10):
        found = accelerator and torch.device(accelerator)
        free = dict.fromkeys([*range(len(gpus)), "mps" if accelerator == "mps" else "cpu"], memory) | {"cpu": 10**11}
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: accelerator == "cuda")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(
            torch.cuda,
            "get_device_capability",
            lambda at: gpus[(at.index if isinstance(at, torch.device) else at) or 0],
        )
        monkeypatch.setattr(device_map, "get_max_memory", lambda: dict(free))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (memory, memory))
        monkeypatch.setattr(shutil, "which", lambda name: name if nvidia else None)
        monkeypatch.setattr(sys, "platform", system)

    return describe


@pytest.fixture
def told():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught]


@pytest.fixture
def staying_on_the_cpu(monkeypatch):
    """Loading goes as for the device that is named, but for the last move."""
    monkeypatch.setattr("mllama_gguf.packing.options.with_advice", lambda *_, **__: None)


def chosen(**options):
    return str(LoadOptions.parse(**options).device)


@pytest.mark.parametrize("options", [{}, {"device_map": "auto"}])
def test_a_mac_defaults_to_its_cpu(machine, told, options):
    machine("mps", system="darwin")
    assert chosen(**options) == "cpu"
    assert not told()


def test_without_a_gpu_nothing_is_offloaded_however_little_memory_is_free(machine, load, monkeypatch):
    machine("mps", system="darwin")
    monkeypatch.setattr("mllama_gguf.packing.device_map.Partition.reserve", lambda *_: 10**12)
    assert load(device=None, device_map="auto").hf_device_map == {"": "cpu"}


def test_mps_is_taken_when_asked_for_and_warns_once(load, told, staying_on_the_cpu):
    assert chosen(device="mps") == "mps"
    load(tiny.Q4_K_M, device="mps")
    (message,) = told()
    assert "none for mps" in message
    assert "device='cpu'" in message


@pytest.mark.parametrize(
    ("gpu", "built", "runs"),
    [
        ((7, 5), CUDA_13, True),
        ((8, 9), CUDA_13, True),
        ((13, 0), CUDA_13, True),
        ((6, 1), CUDA_13, False),
        ((7, 0), CUDA_13, False),
        ((6, 1), ["sm_50", "sm_60", "sm_90"], True),
        ((12, 0), ["sm_50", "sm_60", "sm_90"], False),
        ((9, 0), ["sm_90a"], True),
        ((10, 0), ["compute_90a"], False),
    ],
)
def test_only_a_gpu_that_torch_has_code_for_is_the_default(machine, told, gpu, built, runs):
    machine("cuda", [gpu], built)
    assert [chosen(), chosen(device_map="auto")] == (["cuda", "cuda:0"] if runs else ["cpu", "cpu"])
    assert [f"which is sm_{gpu[0]}{gpu[1]}" in message for message in told()] == ([] if runs else [True])


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """The 11B's modules in Q4_K_M, on the meta device."""
    size = make_full_size.SIZES["11b"]
    text = TextConfig(128256, 128264, 4096, 14336, 40, size.cross_layers, 32, 8, 128, 1e-5, [1.0] * 64)
    vision = VisionConfig(1280, 5120, 32, 8, make_full_size.TAPS, 16, 1e-5, 560, 14, 4)
    entries = [*make_full_size.text_tensors(size), *make_full_size.vision_tensors(size.width)]
    types = {name: qtype for name, _, qtype in entries}
    with torch.device("meta"):
        model = EngineModel(text, vision)
        for name, module in model.named_modules():
            if (qtype := types.get(file_name(f"{name}.weight"))) not in (None, gguf.GGMLQuantizationType.F32):
                shape = gguf.quant_shape_to_byte_shape(module.weight.shape, qtype)
                module.weight = torch.nn.Parameter(torch.empty(shape, dtype=torch.uint8), requires_grad=False)
    return model


@pytest.fixture
def placed(full_size, machine, monkeypatch):
    """The parts that are off a GPU with so many GB free, or None if the model is moved there whole."""

    def place(free, max_length=8192, **options):
        machine("cuda", [(8, 6)], memory=int(free * 1e9))
        monkeypatch.setattr("mllama_gguf.packing.options.with_advice", lambda move, *_, **__: moves.append(move))
        moves = []
        chosen = LoadOptions.parse(kernels="torch", **options)
        chosen.place(full_size.to(chosen.dtype), full_size.partition(chosen.dtype, max_length), spread=True)
        return device_map.offloaded_parts(moves[0].args[1]) if moves[0].func is device_map.dispatch else None

    return place


def test_a_gpu_with_room_takes_the_whole_model(placed, told):
    assert placed(11.5) is placed(11.5, max_length=131072) is placed(8, device="cuda") is None
    assert not told()


def test_an_8_gb_gpu_keeps_the_decoder_with_no_flag(placed, told):
    assert placed(8.4) == placed(8.4, device_map="auto") == ["v"]
    (message,) = told()
    assert "places them as device_map='auto' does. The vision tower is copied" in message


def test_the_caches_room_gives_way_before_the_decoder_does(placed, told):
    assert placed(7.5) == placed(7.5, device_map="auto") == ["mm", "v"]
    assert placed(7.1) == ["blk.38", "blk.39", "mm", "v"]
    with_a_display, too_small = told()
    assert re.search(r"the decoder stays there.*room for about 3,\d+ tokens", with_a_display)
    assert "0.3 GB to the GPU for every token" in too_small


@pytest.mark.parametrize("tokens", [3000, 8192])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_engines_budgets_fit_what_was_left(full_size, machine, tokens, dtype):
    machine("cuda", [(8, 6)], memory=full_size.partition(dtype, 8192).reserve(tokens))
    with mock.patch.object(torch.cuda, "is_available"):
        budgets = Budgets.of(full_size, dtype, torch.device("cuda"), 8192)
    assert (budgets.text, budgets.images) == (Budget(tokens, tokens, 2048), Budget(6404, 6404))


@pytest.mark.parametrize("cached", [0, 10**9])
def test_a_gpu_that_is_full_and_raises_no_error_warns(placed, told, monkeypatch, cached):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(torch.cuda, "mem_get_info", lambda _: (cached, 0)))
    placed(0, device="cuda")
    assert ["system memory" in message for message in told()] == ([] if cached else [True])


def test_an_old_gpu_beside_a_new_one(machine, told):
    machine("cuda", [(6, 1), (8, 6)])
    assert chosen() == "cuda:1"
    assert list(LoadOptions.parse(device_map="auto").placement.budgets) == [1, "cpu"]
    assert len(told()) == 1
    for options in {"device": "cuda:0"}, {"device_map": {"": 1, "v": 0}}:
        with pytest.raises(ValueError, match="cannot run cuda:0, which is sm_61"):
            chosen(**options)


def test_windows_with_a_gpu_and_a_cpu_only_torch_is_told_once(machine, told):
    machine(system="win32", nvidia=True)
    assert chosen(device="cpu") == "cpu"
    assert not told()
    assert chosen() == chosen() == chosen(device_map="auto") == "cpu"
    (message,) = told()
    assert "CUDA build" in message
    assert "triton-windows" in message
    with pytest.raises(ValueError, match=r"CPU only.*CUDA build"):
        chosen(device="cuda")


@pytest.mark.parametrize(("system", "nvidia"), [("win32", False), ("linux", True)])
def test_others_are_told_nothing(machine, told, system, nvidia):
    machine(system=system, nvidia=nvidia)
    assert chosen() == "cpu"
    assert not told()


@pytest.mark.parametrize(("system", "package"), [("win32", "triton-windows"), ("linux", "triton")])
def test_a_gpu_without_triton_is_told_once_and_nothing_about_the_cpu(
    load, machine, told, monkeypatch, staying_on_the_cpu, system, package
):
    model = load(tiny.Q4_K_M).model
    machine("cuda", [(8, 6)], system=system)
    monkeypatch.setattr(library, "why_unavailable", lambda *_: "they were not built")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    LoadOptions.parse().place(model)
    (message,) = told()
    assert f"(pip install {package})" in message


@pytest.mark.parametrize("compiled", [False, True])
def test_missing_cpu_kernels_matter_only_once_a_model_runs_on_the_cpu(
    load, thin, told, monkeypatch, staying_on_the_cpu, dynamo, compiled
):
    monkeypatch.setattr(library, "why_unavailable", lambda *qtype: "they were not built" if qtype else None)
    monkeypatch.setattr("mllama_gguf.quant.int8.is_available", lambda: False)
    pipe = load(thin, device="meta")
    assert not told()
    if compiled:
        pipe.model.output.compile(fullgraph=True, backend="eager")
        pipe.model.output(torch.zeros(1, 64))
    else:
        logits(pipe)
    assert ["CPU kernels: they were not built" in message for message in told()] == [True]


def test_a_model_for_the_cpu_is_told_as_it_loads(load, monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: "portable")
    with pytest.warns(UserWarning, match="slower, portable"):
        load()
