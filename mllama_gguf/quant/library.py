"""Loads the C++ library of `csrc/`, and chooses its instruction set."""

import ctypes
import functools
import importlib.util
import sys

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf import internals
from mllama_gguf.quant import structs
from mllama_gguf.quant.formats.codebooks import TABLES
from mllama_gguf.quant.ggml_types import QuantType

INSTRUCTION_SETS = ("vnni", "avx_vnni", "avx2", "neon", "portable")  # The first that runs here is used.
READ_STREAMS = 1, 2, 4  # Those of the GEMVs. Which is quickest depends on the processor.


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("mllama_gguf.quant._kernels")
    if spec is None or spec.origin is None:
        advice = " with GCC or Clang on the PATH" if sys.platform == "linux" else ", and `pip install -v` will say why"
        raise OSError(f"they were not built: reinstall mllama-gguf{advice}")
    return load(spec.origin)


def load(path: str) -> ctypes.CDLL:
    """A build of the library, ready to run. Raises `OSError` if it cannot be."""
    parallel_for = getattr(internals.torch_cpu_library(), "torch_parallel_for", None)
    if parallel_for is None:
        raise OSError("this build of torch does not export torch_parallel_for")

    library, pointer = ctypes.CDLL(path), ctypes.c_void_p
    if (
        not hasattr(library, "mllama_interface_version")
        or library.mllama_interface_version() != structs.INTERFACE_VERSION
    ):
        raise OSError("they were built from another version's sources: reinstall mllama-gguf")
    for name, kind in structs.FUNCTIONS.items():
        getattr(library, name).argtypes = [pointer, ctypes.POINTER(kind)]
    tables = (pointer * len(TABLES))(*(table.data_ptr() for table in TABLES.values()))
    library.mllama_init(ctypes.cast(parallel_for, pointer), tables)
    library.mllama_kernels.restype = pointer
    library.mllama_supports.argtypes = [pointer, ctypes.c_int64]
    return library


@functools.cache
def _kernels(instruction_set: str) -> ctypes.c_void_p:
    return ctypes.c_void_p(_library().mllama_kernels(instruction_set.encode()))


def runnable() -> list[str]:
    """The instruction sets that this processor has. Raises `OSError` if the library cannot be loaded."""
    return [name for name in INSTRUCTION_SETS if _kernels(name)]


@functools.cache
def instruction_set() -> str:
    """The one in use."""
    return runnable()[0]


@functools.cache
def why_unavailable(qtype: QuantType = GGMLQuantizationType.F16) -> str | None:
    """What keeps the kernels from running this type here, if anything."""
    try:
        covered = _library().mllama_supports(_kernels(instruction_set()), qtype)
    except OSError as error:
        return str(error)
    return None if covered else f"they do not cover {qtype.name}"


@functools.cache
def multiplies_floats_best() -> bool:
    """Whether large matmuls of floats should be ours. Torch's may have wider vectors, or Apple's matrix unit."""
    ours, torchs = instruction_set(), torch.backends.cpu.get_cpu_capability()
    return ours == "vnni" or (ours in ("avx_vnni", "avx2") and torchs != "AVX512")


class View(ctypes.Structure):
    """A read-only view of a file on Windows, as in `csrc/copy_on_write.cpp`."""

    _fields_ = ("start", ctypes.c_void_p), ("size", ctypes.c_int64), ("next", ctypes.c_void_p)

    def watch(self) -> bool:
        """Whether a write to it now makes a private copy. Then this must live until `unwatch`."""
        return not why_unavailable() and bool(_library().mllama_watch(ctypes.byref(self)))

    def unwatch(self) -> None:
        _library().mllama_unwatch(ctypes.byref(self))


def run(function: str, argument: structs.Struct) -> None:
    """Call one of `structs.FUNCTIONS`. Native code trusts every field of its argument."""
    if not getattr(_library(), function)(_kernels(instruction_set()), argument):
        raise torch.OutOfMemoryError("A native kernel could not get its memory or its threads.")


def release_memory() -> None:
    """Give the system back what freed tensors took, where the C library would keep it."""
    if not why_unavailable():
        _library().mllama_release_memory()


def read(data: Tensor, streams: int) -> None:
    """Only read contiguous `data`, in `streams` places at once on each thread: the limit of a decoding step's speed."""
    run("mllama_read", structs.Reading(torch.get_num_threads(), data, data.nbytes, streams))
