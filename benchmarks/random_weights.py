"""Random packed matrices whose values are centred and of a size that keeps a deep model finite."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# For each block format: the byte offset of each half-precision scale, and its value for a deviation near 1.
SCALES = {
    GGMLQuantizationType.Q4_K: {0: 1 / 260, 2: 7.5 / 260},
    GGMLQuantizationType.Q6_K: {208: 1 / 1370},
    GGMLQuantizationType.Q8_0: {0: 1 / 74},
    GGMLQuantizationType.Q4_0: {0: 1 / 4.6},
}


def random_packed(rng: np.random.Generator, rows: int, length: int, qtype: GGMLQuantizationType) -> np.ndarray:
    """uint8 `[rows, bytes per row]`, with a deviation near `1 / sqrt(length)`.

    Block formats that `SCALES` lacks get random scales too, which serves only for timing one layer.
    """
    deviation = length**-0.5
    if qtype.name in ("F16", "F32"):
        values = rng.standard_normal((rows, length), dtype=np.float32) * np.float32(deviation)
        return values.astype({"F16": np.float16, "F32": np.float32}[qtype.name]).view(np.uint8)
    weights, size = GGML_QUANT_SIZES[qtype]
    blocks = rng.integers(0, 256, (rows * length // weights, size), dtype=np.uint8)
    for offset, scale in SCALES.get(qtype, {}).items():
        blocks[:, offset : offset + 2] = np.array([scale * deviation], dtype=np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)
