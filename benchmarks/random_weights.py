"""Random weights that are centred and of a size that keeps a deep model finite, and GGUF files of them."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import GGUFValueType, GGUFWriter, quant_shape_to_byte_shape

from mllama_gguf.quant.ggml_types import BLOCK_SIZES, QuantType

Entry = tuple[str, tuple[int, ...], Q]  # A tensor's name, shape and type.

# For each block format: the byte offset of each half-precision scale, and its value for a deviation near 1.
SCALES = {Q.Q4_K: {0: 1 / 260, 2: 7.5 / 260}, Q.Q6_K: {208: 1 / 1370}, Q.Q8_0: {0: 1 / 74}, Q.Q4_0: {0: 1 / 4.6}}
# Normal values are slow to draw, so a larger matrix repeats so many. It is a prime, so that no two rows are alike.
POOL = 262139


def random_packed(rng: np.random.Generator, rows: int, length: int, qtype: QuantType) -> np.ndarray:
    """uint8 `[rows, bytes per row]`, with a deviation near `1 / sqrt(length)`.

    Block formats that `SCALES` lacks get random scales too, which serves only for timing one layer.
    """
    deviation = length**-0.5
    if qtype.name in ("F16", "F32"):
        values = rng.standard_normal(min(rows * length, POOL), dtype=np.float32) * np.float32(deviation)
        values = values.astype({"F16": np.float16, "F32": np.float32}[qtype.name])
        return np.resize(values, (rows, length)).view(np.uint8)
    weights, size = BLOCK_SIZES[qtype]
    count = rows * length // weights * size
    blocks = rng.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(-1, size)
    for offset, scale in SCALES.get(qtype, {}).items():
        blocks.view(np.float16)[:, offset // 2] = scale * deviation
    return blocks.reshape(rows, -1)


def random_tensor(rng: np.random.Generator, name: str, shape: tuple[int, ...], qtype: Q) -> np.ndarray:
    """A packed matrix, or a float32 vector: near 1 for a norm's weight, 0.5 for a gate, and 0 for a bias."""
    if len(shape) > 1:
        return random_packed(rng, shape[0], math.prod(shape[1:]), qtype)
    centre = 1 if name.endswith((".weight", ".scale")) else 0.5 if name.endswith("gate") else 0
    return rng.normal(centre, 0.02, shape).astype(np.float32)


def write_gguf(
    out: Path, keys: Mapping[str, Any], entries: Sequence[Entry] = (), values: Callable = random_tensor
) -> Path:
    """One tensor is in memory at a time. Where `values` gives None, the file has a hole of zeros."""
    partial, rng = out.with_name(out.name + ".partial"), np.random.default_rng(0)
    writer = GGUFWriter(partial, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    byte_shapes = [quant_shape_to_byte_shape(shape, qtype) for _, shape, qtype in entries]
    for (name, _, qtype), byte_shape in zip(entries, byte_shapes, strict=True):
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), qtype)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        file = writer.fout[0]
        for entry, byte_shape in zip(entries, byte_shapes, strict=True):
            file.seek(-file.tell() % writer.data_alignment, io.SEEK_CUR)
            if (data := values(rng, *entry)) is None:
                file.seek(math.prod(byte_shape), io.SEEK_CUR)
            else:
                file.write(data.data)
        file.truncate()
        writer.close()
        return partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
