"""These tests run on the GPU if there is one, and otherwise on the CPU, under Triton's interpreter."""

import contextlib
import dataclasses
import os

import numpy as np
import pytest
import torch

from mllama_gguf.engine import graphs
from mllama_gguf.quant.gpu import support, trial
from simulated_gpu import cpu_as_gpu, use_triton

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def mend_interpreter(monkeypatch):
    from triton.language import bfloat16, float32
    from triton.runtime import interpreter

    def dot(builder, a, b, *rest, real=interpreter.InterpreterBuilder.create_dot):
        """It holds bfloat16 as integers, and would multiply those."""
        if a.dtype == bfloat16:
            a, b = (interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view("f4"), float32) for x in (a, b))
        return real(builder, a, b, *rest)

    def cast(builder, x, kind, real=interpreter.InterpreterBuilder.cast_impl):
        """It would cut off the bits that a GPU rounds."""
        if (x.dtype, kind.scalar) != (float32, bfloat16):
            return real(builder, x, kind)
        return interpreter.TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), bfloat16)

    def patch_tensor(tensor, scope, real=interpreter._patch_lang_tensor):
        """Triton 3.6 makes a loop's bound an integer in a way that NumPy 2.4 refuses."""
        real(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda bound: bound.handle.data.item())

    patched = set()

    def launch(executor, *args, real=interpreter.GridExecutor.__call__, **kwargs):
        patched.clear()
        return real(executor, *args, **kwargs)

    def call(function, *args, real=interpreter.InterpretedFunction.__call__, **kwargs):
        """It would patch the whole language anew for each call, which is most of its time."""
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return real(function, *args, **kwargs)

    builder = interpreter.interpreter_builder  # Its checks for overflow take a third of the time, and are never read.
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture
def device(monkeypatch):
    """Where the Triton kernels run. None has been tried yet."""
    pytest.importorskip("mllama_gguf.quant.gpu.decoder_operators", exc_type=ImportError)
    monkeypatch.setattr("mllama_gguf.quant.gpu.linear_operators.plans", {})
    monkeypatch.setattr(trial, "verdicts", {})
    (forget := support._has_kernels.cache_clear)()
    if DEVICE.type == "cpu":
        monkeypatch.setattr(support, "DEVICE_TYPES", ("cpu",))
    if os.environ.get("TRITON_INTERPRET") == "1":
        mend_interpreter(monkeypatch)
    yield DEVICE
    forget()


@pytest.fixture
def few_programs(device, monkeypatch):
    """The interpreter's time goes by their number."""
    sizes = {"fused.PAIRS": 256, "expansion.ROWS": 256, "decoder_operators.SPLITS": 2, "int8_launches._THREADS": 16384}
    for name, size in sizes.items() if device.type == "cpu" else ():
        monkeypatch.setattr(f"mllama_gguf.quant.gpu.{name}", size)


@pytest.fixture
def int8(few_programs, monkeypatch, tmp_path):
    """The module, with nothing remembered. Its trial reads the times from `.speeds`, by which int8 is faster."""
    from mllama_gguf.quant.gpu import int8, runtime

    def cache(key, real=int8.get_cache_manager):
        with int8.triton.knobs.cache.scope():
            int8.triton.knobs.cache.dir = str(tmp_path)
            return real(key)

    def seconds(call, _):
        return int8.speeds["int8" if isinstance(call.func, int8.Unchecked) else "other"]

    monkeypatch.setattr(int8, "speeds", {"int8": 1, "other": 2}, raising=False)
    monkeypatch.setattr(int8, "fastest", {})
    monkeypatch.setattr(runtime, "seconds", seconds)
    monkeypatch.setattr(int8, "get_cache_manager", cache)
    return int8


@pytest.fixture
def load_for_gpu(load, monkeypatch):
    """Loads a float32 pipeline that takes the GPU's path. Make any reference first. `.graphs` are those captured."""

    def loader(*file, kernels="torch", **options):
        if loader.graphs is None and DEVICE.type == "cpu":
            loader.graphs = stack.enter_context(cpu_as_gpu())
        elif loader.graphs is None:
            loader.graphs, real = [], graphs.capture
            monkeypatch.setattr(graphs, "capture", lambda *args: loader.graphs.append(made := real(*args)) or made)
        placing = {"device": None} if {"device_map", "max_memory"} & options.keys() else {"device": DEVICE}
        pipe = load(*file, **placing | {"dtype": torch.float32, "kernels": "torch", "draft": False} | options)
        if kernels == "auto":
            use_triton(pipe.model)
        return pipe

    loader.graphs = None
    with contextlib.ExitStack() as stack:
        yield loader
