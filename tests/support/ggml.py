"""What ggml itself makes of random bytes, in the types that the `gguf` package cannot expand.

To write the file anew, from a llama.cpp that has them all, such as the one in llama-cpp-python 0.3.38:

    PYTHONPATH=examples:tests python -m support.ggml PATH/TO/libggml-base.so
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

FILE = Path(__file__).parent.parent / "data" / "ggml-types.npz"


class _TypeTraits(ctypes.Structure):
    """The start of `ggml_type_traits`."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


def sample(qtype):
    """uint8 `[blocks, bytes]`, and float32 `[blocks, weights]`. Both the name and the number must be ggml's."""
    with np.load(FILE) as arrays:
        return tuple(arrays[f"{qtype.value}.{qtype.name.lower()}.{part}"] for part in ("bytes", "values"))


def write(library, numbers=(41, 42, 43)):
    get_traits, arrays = ctypes.CDLL(library).ggml_get_type_traits, {}
    get_traits.restype = ctypes.POINTER(_TypeTraits)
    for number in numbers:
        traits = get_traits(number).contents
        data = np.random.RandomState(number).randint(0, 256, (256, traits.type_size), dtype=np.uint8)
        data[:, :2] = np.arange(256)[:, None]  # Every 8-bit float, or scales with every sign and exponent.
        values = np.empty((len(data), traits.blck_size), np.float32)
        traits.to_float(data.ctypes.data, values.ctypes.data, values.size)
        name = f"{number}.{traits.type_name.decode()}"
        arrays |= {f"{name}.bytes": data, f"{name}.values": values}
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    write(sys.argv[1])
