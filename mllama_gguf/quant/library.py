"""Loads the C++ library of `csrc/`, and chooses its instruction set."""

import ctypes
import functools
import importlib.util
import struct
import sys

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.quant.formats.codebooks import TABLES

INSTRUCTION_SETS = ("vnni", "avx2", "neon", "portable")  # The first that runs here is used.


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("mllama_gguf.quant._kernels")
    if spec is None or spec.origin is None:
        advice = " with GCC or Clang on the PATH" if sys.platform == "linux" else ", and `pip install -v` will say why"
        raise OSError(f"they were not built: reinstall mllama-gguf{advice}")
    # Windows finds a loaded DLL by its name. Elsewhere the search goes on into the libraries that torch._C links.
    torch_cpu = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    parallel_for = getattr(torch_cpu, "torch_parallel_for", None)
    if parallel_for is None:
        raise OSError("this build of torch does not export torch_parallel_for")

    library, pointer = ctypes.CDLL(spec.origin), ctypes.c_void_p
    tables = (pointer * len(TABLES))(*(table.data_ptr() for table in TABLES.values()))
    library.mllama_init(ctypes.cast(parallel_for, pointer), tables)
    library.mllama_kernels.restype = pointer
    library.mllama_supports.argtypes = [pointer, ctypes.c_int64]
    return library


@functools.cache
def _kernels(instruction_set: str) -> ctypes.c_void_p:
    return ctypes.c_void_p(_library().mllama_kernels(instruction_set.encode()))


@functools.cache
def instruction_set() -> str:
    """The one in use. Raises `OSError` if the library cannot be loaded."""
    return next(name for name in INSTRUCTION_SETS if _kernels(name))


@functools.cache
def why_unavailable(qtype: GGMLQuantizationType = GGMLQuantizationType.F16) -> str | None:
    """What keeps the kernels from running this type here, if anything."""
    try:
        covered = _library().mllama_supports(_kernels(instruction_set()), qtype)
    except OSError as error:
        return str(error)
    return None if covered else f"they do not cover {qtype.name}"


@functools.cache
def multiplies_floats_best() -> bool:
    """Whether large products of floats should be ours. Torch's may have wider vectors, or Apple's matrix unit."""
    ours, torchs = instruction_set(), torch.backends.cpu.get_cpu_capability()
    return ours == "vnni" or (ours == "avx2" and torchs != "AVX512")


class View(ctypes.Structure):
    """A read-only view of a file on Windows, as in `csrc/copy_on_write.cpp`."""

    _fields_ = ("start", ctypes.c_void_p), ("size", ctypes.c_int64), ("next", ctypes.c_void_p)

    def watch(self) -> bool:
        """Whether a write to it now makes a private copy. Then this must live until `unwatch`."""
        return not why_unavailable() and bool(_library().mllama_watch(ctypes.byref(self)))

    def unwatch(self) -> None:
        _library().mllama_unwatch(ctypes.byref(self))


def heads(x: Tensor, slot_axis: int) -> tuple[Tensor, int, int, int]:
    """The fields of a `Heads`, for `[batch, slots, heads, size]` or `[batch, heads, slots, size]`."""
    if x.stride(3) != 1:
        x = x.contiguous()
    strides, size = x.stride(), x.element_size()
    return x, strides[0] * size, strides[slot_axis] * size, strides[3 - slot_axis] * size


def run(function: str, *fields: Tensor | int | float) -> None:
    """Call a function of `interface.cpp` with the fields of its structure, after the first: the number of threads.

    Native code trusts them all.
    """
    codes = "".join(["d" if type(field) is float else "q" for field in fields])
    words = [field if isinstance(field, (int, float)) else field.data_ptr() for field in fields]
    structure = struct.pack(f"q{codes}", torch.get_num_threads(), *words)
    if not getattr(_library(), function)(_kernels(instruction_set()), structure):
        raise torch.OutOfMemoryError("A native kernel could not get its memory or its threads.")
