"""The private names of Python, torch, diffusers, accelerate, peft and Pillow that we use, but for `dynamo.py`'s.

A new release of one of them may move any of these, so each has a test. Nothing heavy is imported until it is needed.
"""

import ctypes
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

# Python


def holds(lock: Any) -> bool:
    """Whether this thread has the `threading.RLock`."""
    return lock._is_owned()


# torch's modules and tensors


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Reading it is several times quicker than reading attributes."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def wrap_members(table: nn.Module, wrap: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replace the dict in which a `ModuleDict` or a `ParameterDict` keeps its members."""
    name = "_parameters" if isinstance(table, nn.ParameterDict) else "_modules"
    vars(table)[name] = wrap(vars(table)[name])


def has_forward_hooks(module: nn.Module) -> bool:
    """Its own, or those registered for all modules."""
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def has_function_modes() -> bool:
    """Whether a `TorchFunctionMode` is active, other than that of a default device."""
    modes = [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]
    return any(not isinstance(mode, DeviceContext) for mode in modes)


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The dicts that `has_forward_hooks` reads. They fill and empty as hooks come and go."""
    own = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    return [*own, every_module._global_forward_hooks, every_module._global_forward_pre_hooks]


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    vars(target).update({name: value for name, value in vars(source).items() if "_hooks" in name})


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, bool]:
    """The device, dtype and `non_blocking` that the arguments of `.to` name."""
    return torch._C._nn._parse_to(*args, **kwargs)[:3]


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Each rises with a change in place. A tensor that was made in inference mode keeps none, and must not be given."""
    return list(map(operator.attrgetter("_version"), tensors))


def as_subclass(cls: Any, data: Tensor, requires_grad: bool) -> Any:
    return Tensor._make_subclass(cls, data, requires_grad)


def torch_cpu_library() -> ctypes.CDLL:
    # Windows finds a loaded DLL by its name. Elsewhere the search goes on into the libraries that torch._C links.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


_abandoned_graphs: list[torch.cuda.CUDAGraph] = []


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """On the stream of a capture that has failed.

    Some releases of torch then leave its allocators and its default generator capturing (pytorch issue 180395).
    """
    try:
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    except RuntimeError:  # The capture was ended in full.
        return
    _abandoned_graphs.append(graph)  # The allocator of pinned memory cannot be told, and keeps a pointer to it.
    # The generator refuses to draw until some capture ends.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, torch.cuda.current_stream(), capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")  # An empty graph would warn.


# torch's compiler


def uncompiled(module: nn.Module) -> Any:
    """The module inside what `torch.compile` returned, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def network_of(model: Any) -> Any:
    """The module inside the wrappers of `torch.compile` and of `peft.get_peft_model`."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    return uncompiled(module) is not module or module._compiled_call_impl is not None


def has_own_cuda_graphs(module: nn.Module) -> bool:
    """Whether it is compiled with Inductor's, as by `mode="reduce-overhead"`."""
    backend: Any = vars(module).get("dynamo_ctx")
    if call := module._compiled_call_impl:
        call = inspect.unwrap(call, stop=lambda each: each.__globals__["__name__"].startswith("torch._dynamo."))
        cells = dict(zip(call.__code__.co_freevars, call.__closure__ or (), strict=True))
        backend = cells["self"].cell_contents if "self" in cells else None
    backend = getattr(backend, "callback", None)  # The public `get_compiler_config` gives None under `fullgraph`.
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    if getattr(backend, "compiler_name", None) != "inductor":
        return False
    from torch._inductor import config

    return getattr(backend, "config", {}).get("triton.cudagraphs", config.triton.cudagraphs)


@contextmanager
def guarding_hooks() -> Iterator[None]:
    """What is compiled inside is compiled anew when a module gets its first hook, which dynamo would otherwise skip."""
    config: Any = torch._dynamo.config
    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = before


def wrap_compiled_call(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    module._compiled_call_impl = wrap(module._compiled_call_impl)


def wrap_call_for_compile(module: nn.Module, around: Callable[..., Any]) -> None:
    """`torch.compile(module)` then calls `around(call, *args, **kwargs)` eagerly, and compiles only within `call`."""
    vars(module)["__call__"] = _Outside(around).enter  # Calling the module itself reads only its class's.


class _Outside:
    def __init__(self, around: Callable[..., Any]) -> None:
        torch._dynamo.eval_frame.skip_code(_Outside.enter.__code__)
        self._around = around

    def enter(self, /, *args: Any, **kwargs: Any) -> Any:
        set_callback = torch._C._dynamo.eval_frame.set_eval_frame

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            set_callback(callback)
            try:
                return module(*args, **kwargs)
            finally:
                set_callback(None)

        callback = set_callback(None)
        try:
            return self._around(call, *args, **kwargs)
        finally:
            set_callback(callback)


def allows_dynamic_shapes() -> bool:
    """False within a call of what was compiled with `dynamic=False`."""
    return torch._dynamo.config.automatic_dynamic_shapes


def assert_in_graph(condition: Tensor, message: str) -> None:
    """A `RuntimeError` when the graph runs, unless the one value is true. The host does not wait to read it."""
    torch._assert_async(condition, message)


def mark_static_address(tensor: Tensor) -> None:
    """Promise that its address stays, so that a CUDA graph uses it in place. Only then may a graph write to it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def _traced_graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def inductor_settings() -> dict[str, Any] | None:
    """Those with which the frame that dynamo is now tracing will be compiled, or None if it is for another backend."""
    from torch._inductor import config

    backend = _traced_graph().compiler_fn
    if getattr(backend, "_compiler_name", None) != "inductor":
        return None
    return config.get_config_copy() | getattr(backend, "config", {}) | {"dynamic": getattr(backend, "dynamic", None)}


def specialize_floats() -> None:
    """For the rest of the frame that dynamo is now tracing, a Python float is a constant and never a symbol."""
    config: Any = torch._dynamo.config
    if not config.specialize_float:
        config.specialize_float = True
        _traced_graph().add_cleanup_hook(lambda: setattr(config, "specialize_float", False))


def use_lite_mode() -> None:
    """If Inductor is to compile the graph that dynamo is now tracing, it does so with `mode="lite"`.

    Its C++ wrapper cannot call most of torch's operators, so under that nothing changes.
    """
    if (settings := inductor_settings()) and not (settings["fallback_by_default"] or settings["cpp_wrapper"]):
        from torch._inductor import config, list_mode_options

        graph, lite = _traced_graph(), list_mode_options("lite") | {"size_asserts": False, "alignment_asserts": False}
        graph.compiler_fn = config.patch(lite)(graph.compiler_fn)
        graph.compiler_fn.config = lite | getattr(graph.compiler_fn, "config", {})  # For `inductor_settings`.


def freezes_weights() -> bool:
    """Whether weights become a graph's constants, so that layers cannot share one."""
    from torch._inductor import config

    return config.freezing


def mark_unbacked(tensor: Tensor, *dims: int) -> None:
    """One graph then serves every size of these, 1 included."""
    torch._dynamo.decorators.mark_unbacked(tensor, list(dims))


def compiler_error() -> type[Exception]:
    """The base of all its failures, such as the lack of a C++ compiler."""
    from torch._dynamo.exc import ShortenTraceback

    return ShortenTraceback


def needs_no_dispatcher(tensor: Tensor) -> bool:
    """Whether calling an operator on it would only run the operator's kernel: nothing traces, watches or transforms."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.requires_grad
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses import fake_tensor

    return fake_tensor.is_fake(tensor)


def outside_tracing() -> AbstractContextManager[object]:
    """Operators run on real tensors inside, even while a graph is being traced."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def new_unbacked_size() -> Any:
    """For a fake implementation. The public `new_dynamic_size` breaks the graph unless `fullgraph=True`."""
    return torch._library.fake_impl.allocate_size(torch.library.get_ctx()._shape_env)


def find_cpp_compiler() -> str:
    """Raises `RuntimeError` if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


def aoti() -> Any:
    """The module that has `aoti_compile_and_package` and `aoti_load_package`."""
    import torch._inductor

    return torch._inductor


# diffusers and accelerate


def accelerate_hook(module: nn.Module) -> Any:
    return getattr(module, "_hf_hook", None)


def group_offload_hook(module: nn.Module) -> Any:
    registry = getattr(module, "_diffusers_hook", None)
    return None if registry is None else registry.get_hook("group_offloading")


def checkpointing_function(module: nn.Module) -> Callable[..., Any]:
    """The one that `enable_gradient_checkpointing` gave it."""
    return module._gradient_checkpointing_func  # type: ignore[return-value]


def float32_modules(model: Any) -> list[str]:
    """The names of those that keep float32 in any compute type."""
    return list(model._keep_in_fp32_modules or ())


def ignored_on_load(model: Any) -> list[str]:
    """Patterns of the tensors that published checkpoints have and the model does not."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def unsplit_blocks(model: Any) -> list[str]:
    """The names of the classes that a device map keeps on one device."""
    return sorted(model._no_split_modules)


def only_captures_outputs(module: nn.Module) -> bool:
    """Whether it has no forward hooks but those that transformers leaves for `output_attentions` and the like."""
    hooks = [hook for table in forward_hook_tables([module]) for hook in table.values()]
    return all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def has_own_adapter(model: Any) -> bool:
    """From transformers' `add_adapter` or `load_adapter`, and not from a wrapper of peft's."""
    return model._hf_peft_config_loaded


def repeated_blocks(model: Any) -> list[str]:
    """The names of the classes that `compile_repeated_blocks` compiles."""
    return list(model._repeated_blocks)


def set_repeated_blocks(model: Any, names: list[str]) -> None:
    model._repeated_blocks = names


# peft


def adapter_names(layer: Any) -> list[str]:
    return layer._all_available_adapter_names()


ACTIVE_ADAPTERS = "_active_adapter"  # The attribute of a layer from which its `active_adapters` come.


def is_lora_layer(layer: object) -> bool:
    """Whether it is peft's LoRA over a linear layer, an embedding or a convolution, and no subclass of those."""
    names = "Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d"
    return type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ in names


def is_lora_linear(layer: nn.Module) -> bool:
    """Whether it is peft's LoRA over a linear layer, and no subclass of that."""
    return is_lora_layer(layer) and type(layer).__name__ == "Linear"


# torch's attention kernels. The public way to choose one, `sdpa_kernel`, sets flags for every thread.


def flash_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """All are `[B, H, S, E]`. If `causal`, the queries are those of the last keys."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)[0]


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The same as `flash_attention`, on the memory-efficient kernel."""
    out = torch.ops.aten._efficient_attention_forward(
        *(each.transpose(1, 2) for each in (q, k, v)),
        **dict.fromkeys(["bias", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]),
        dropout_p=0.0,
        custom_mask_type=2 if causal else 0,  # 2 is `CausalVariant.LOWER_RIGHT`, whose module imports dynamo.
    )
    return out[0].transpose(1, 2)


# Pillow

_PILLOWS_CHECK = Image._decompression_bomb_check
_size_check = ContextVar[Callable[[tuple[int, int]], None] | None]("size_check", default=None)
_size_check_lock, _size_check_users = threading.Lock(), 0


def _check_size(size: tuple[int, int], **options: Any) -> None:
    if check := _size_check.get():
        check(size)
    else:
        _PILLOWS_CHECK(size, **options)


@contextmanager
def pillow_size_check(check: Callable[[tuple[int, int]], None]) -> Iterator[None]:
    """In this thread alone, Pillow calls `check` in place of its own check against `MAX_IMAGE_PIXELS`."""
    global _size_check_users
    token = _size_check.set(check)
    with _size_check_lock:
        _size_check_users += 1
        if Image._decompression_bomb_check is _PILLOWS_CHECK:  # A check that the program put there stays.
            Image._decompression_bomb_check = _check_size
    try:
        yield
    finally:
        _size_check.reset(token)
        with _size_check_lock:
            _size_check_users -= 1
            if not _size_check_users and Image._decompression_bomb_check is _check_size:
                Image._decompression_bomb_check = _PILLOWS_CHECK


# torch's casts and moves


def set_apply(module: nn.Module, apply: Callable[..., nn.Module]) -> None:
    """Every cast or move of this one module, or of a parent, then calls `apply(fn, recurse=True)`."""
    vars(module)["_apply"] = apply


def class_apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool) -> nn.Module:
    """What the module does without `set_apply`."""
    return type(module)._apply(module, fn, recurse)
