"""Each private name of another library that the package uses still does what it did."""

import ctypes
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mllama_gguf import internals
from mllama_gguf.diffusion.breaks.hidream import route
from mllama_gguf.dynamo import generate_no_code, mark_dynamic, room_for_variants
from mllama_gguf.quant import library, structs


def test_who_holds_a_lock():
    with (lock := threading.RLock()), ThreadPoolExecutor(1) as other:
        assert (internals.holds(lock), other.submit(internals.holds, lock).result()) == (True, False)
    assert not internals.holds(lock)


def test_modules():
    outer, other = nn.Sequential(inner := nn.Linear(2, 2, bias=False)), nn.Identity()
    assert internals.children(outer) == {"0": inner}
    assert internals.own_parameters(inner) == {"weight": inner.weight, "bias": None}
    tables = internals.forward_hook_tables([inner])
    assert (internals.has_forward_hooks(inner), any(tables)) == (False, False)
    everywhere = nn.modules.module.register_module_forward_hook, nn.modules.module.register_module_forward_pre_hook
    for register in inner.register_forward_hook, inner.register_forward_pre_hook, *everywhere:
        with register(lambda *_: None):
            assert (internals.has_forward_hooks(inner), any(tables)) == (True, True)
    inner.register_forward_hook(lambda *_: "hooked")
    internals.copy_hooks(inner, other)
    assert other(1) == "hooked"


def test_function_modes():
    with torch.device("cpu"):
        assert not internals.has_function_modes()
        with torch.overrides.BaseTorchFunctionMode():
            assert internals.has_function_modes()


def test_tensors():
    assert internals.parse_to("meta", torch.half, non_blocking=True) == (torch.device("meta"), torch.half, True)
    tensor = torch.ones(1)
    assert internals.versions([tensor]) < internals.versions([tensor.neg_()])
    assert type(internals.as_subclass(nn.Parameter, tensor, False)) is nn.Parameter
    assert internals.torch_cpu_library().torch_parallel_for


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_abandoning_a_capture():
    assert re.search(r"\(arg0: .*, arg1: tuple", torch._C._cuda_endAllocateToPool.__doc__, re.IGNORECASE)
    internals.abandon_capture(None, (0, 12345))  # There is none to abandon.
    assert None not in internals._abandoned_graphs


def test_compiled_modules():
    module = nn.Identity()
    wrapper = torch.compile(module, backend="eager")
    assert internals.uncompiled(wrapper) is internals.uncompiled(module) is module
    assert (internals.is_compiled(wrapper), internals.is_compiled(module)) == (True, False)
    module.compile(backend="eager")
    internals.wrap_compiled_call(module, lambda _: lambda x: "wrapped")
    assert (internals.is_compiled(module), module(1)) == (True, "wrapped")


@pytest.mark.parametrize("options", [{"backend": "eager"}, {}, {"mode": "reduce-overhead"}], ids=str)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_whether_a_module_has_cuda_graphs(options, fullgraph):
    wrapper = torch.compile(module := nn.Sequential(), fullgraph=fullgraph, **options)
    assert not internals.has_own_cuda_graphs(module)
    module.compile(fullgraph=fullgraph, **options)
    internals.wrap_compiled_call(module, room_for_variants())
    assert internals.has_own_cuda_graphs(wrapper) == internals.has_own_cuda_graphs(module) == ("mode" in options)


def test_a_hook_that_comes_after_compiling(dynamo):
    inner, x = nn.Identity(), torch.ones(1)
    compiled = torch.compile(lambda x: inner(x) + 1, backend="eager")
    with internals.guarding_hooks():
        assert compiled(x) == 2
    inner.register_forward_hook(lambda _, __, out: -out)
    assert compiled(x) == 0
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_an_assertion_in_a_graph(dynamo):
    check = torch.compile(lambda x: internals.assert_in_graph(x.all(), "a zero"), fullgraph=True, backend="eager")
    check(torch.ones(2))
    with pytest.raises(RuntimeError, match="a zero"):
        check(torch.zeros(2))


def test_marks(dynamo):
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in 3, 5:
        mark_dynamic(x := torch.ones(size), 0)
        internals.mark_static_address(x)
        compiled(x)
    (graph,) = graphs
    assert "unguarded" in str([node.meta.get("tensor_dict") for node in graph.graph.nodes])


def test_inductors_settings(dynamo):
    seen = []

    @torch.compiler.assume_constant_result
    def look():
        return seen.append(internals.inductor_settings()) or 1

    for options in {"backend": "eager"}, {}, {"mode": "reduce-overhead", "dynamic": True}:
        torch.compile(lambda x: x.view(look()), **options)(torch.ones(1))
    other, usual, with_graphs = seen
    assert (other, usual["dynamic"], with_graphs["dynamic"]) == (None, None, True)
    assert (usual["cpp_wrapper"], usual["triton.cudagraphs"], with_graphs["triton.cudagraphs"]) == (False, False, True)


def test_lite_mode_lasts_for_one_graph(dynamo, monkeypatch):
    modes, config = [], torch._inductor.config
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, *_, **__: modes.append(config.fallback_by_default) or graph,
    )
    torch.compile(lambda x: generate_no_code() or x + 1, fullgraph=True)(torch.ones(1))
    torch.compile(lambda x: x + 2, fullgraph=True)(torch.ones(1))
    assert modes == [True, False]
    with config.patch(freezing=True):
        assert internals.freezes_weights()
    assert not internals.freezes_weights()


def test_an_unbacked_size_may_be_one(dynamo):
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    for size in 1, 3:
        internals.mark_unbacked(x := torch.ones(size), 0)
        assert compiled(x).tolist() == [2] * size
    assert dynamo() == 1


def test_code_around_a_compiled_call(dynamo):
    module, seen = nn.Sequential(nn.Linear(2, 2)), []

    class Traced(nn.Module):
        def forward(self, x):
            return module(x) * torch.compiler.is_dynamo_compiling()

    def around(call, x):
        seen.append((x.sum().item(), torch.compiler.is_dynamo_compiling(), internals.allows_dynamic_shapes()))
        return call(outer, x + 1)

    internals.wrap_call_for_compile(outer := Traced(), around)
    x = torch.ones(2)
    assert not outer(x).any()
    assert torch.equal(torch.compile(outer, fullgraph=True, backend="eager")(x), module(x + 1))
    assert (seen, dynamo()) == ([(2, False, True)], 1)
    torch.compile(outer, backend="eager", dynamic=False)(x)
    assert seen[-1] == (2, False, False)


def test_specializing_floats(dynamo):
    graphs, norm = [], nn.LayerNorm(2)
    specialize = torch.compiler.assume_constant_result(lambda: internals.specialize_floats() or 0)
    record = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    torch.compile(lambda x: (x + specialize()) * norm.eps, dynamic=True, backend=record)(torch.ones(2))
    assert "1e-05" in graphs[0].code
    assert not torch._dynamo.config.specialize_float


def test_the_compilers_limit_errors_and_tools(dynamo):
    with room_for_variants():
        assert torch._dynamo.config.recompile_limit == 64
    assert torch._dynamo.config.recompile_limit == 8
    with pytest.raises(internals.compiler_error()):
        torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
    assert internals.find_cpp_compiler()
    assert callable(internals.aoti().aoti_compile_and_package) and callable(internals.aoti().aoti_load_package)


def test_fake_tensors():
    with FakeTensorMode(shape_env=ShapeEnv()):
        assert internals.is_fake(choices := torch.ones(4).long())
        assert isinstance(route(choices, 2)[0].shape[0], torch.SymInt)  # By `new_unbacked_size`.
        with internals.outside_tracing():
            assert not internals.is_fake(torch.ones(1))


def test_diffusers_and_accelerate(load):
    whole, grouped = load(), load()
    assert internals.accelerate_hook(whole.model) is None
    whole.enable_model_cpu_offload(device="cpu")
    assert internals.accelerate_hook(whole.model).execution_device == whole._execution_device

    assert internals.group_offload_hook(grouped.model.blk[0]) is None
    grouped.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=2)
    assert internals.group_offload_hook(grouped.model.blk[0]).config.num_blocks_per_group == 2

    grouped.model.enable_gradient_checkpointing(print)
    assert internals.checkpointing_function(grouped.model.v) is print

    internals.set_repeated_blocks(whole.model, ["VisionLayer"])
    whole.model.compile_repeated_blocks(backend="eager")
    assert internals.repeated_blocks(whole.model) == ["VisionLayer"]
    assert (internals.is_compiled(whole.model.v.blk[0]), internals.is_compiled(whole.model.blk[0])) == (True, False)


def test_what_a_diffusers_model_asks_of_its_loader():
    assert "time_embedder" in internals.float32_modules(diffusers.WanTransformer3DModel)
    assert internals.ignored_on_load(diffusers.WanTransformer3DModel) == ["norm_added_q"]
    assert internals.float32_modules(diffusers.ModelMixin) == internals.ignored_on_load(diffusers.ModelMixin) == []


def test_peft():
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(2, 2)), "a")
    assert internals.adapter_names(model[0]) == ["a"]
    assert (internals.is_lora_linear(model[0]), internals.is_lora_linear(model[0].base_layer)) == (True, False)
    assert (internals.is_lora_layer(model[0]), internals.is_lora_layer(model[0].base_layer)) == (True, False)
    setattr(model[0], internals.ACTIVE_ADAPTERS, ["b"])
    assert model[0].active_adapters == ["b"]
    for table in model[0].lora_A, nn.ParameterDict({"a": torch.ones(1)}):
        internals.wrap_members(table, lambda members: members | {"a": None})
        assert table["a"] is None
    inner = nn.Sequential(nn.Linear(2, 2))
    wrapped = peft.get_peft_model(inner, peft.LoraConfig(target_modules=["0"]))
    assert internals.network_of(wrapped) is internals.network_of(torch.compile(wrapped, backend="eager")) is inner


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")
def test_each_structure_is_laid_out_as_the_compiler_does():
    checks = ['#include "interface.h"', "#include <cstddef>"]
    for kind in structs.Struct.__subclasses__():
        checks.append(f"static_assert(sizeof({kind.__name__}) == {ctypes.sizeof(kind)});")
        for name, _ in kind._fields_:
            checks.append(f"static_assert(offsetof({kind.__name__}, {name}) == {getattr(kind, name).offset});")
    assert len(checks) > 100
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", Path(structs.__file__).parent / "csrc", "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(checks), text=True, check=True)
    with pytest.raises(TypeError, match="Norm has 2 fields, got 1"):
        structs.Norm(None)


def test_a_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(structs, "INTERFACE_VERSION", 1)
    with pytest.raises(OSError, match="another version"):
        library._library.__wrapped__()
