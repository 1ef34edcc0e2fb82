"""ggml's tensor types: those that the `gguf` package lists, and the ones that it lacks."""

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class ExtraType(IntEnum):
    """The types that ggml has and `gguf.GGMLQuantizationType` does not, by ggml's names and numbers."""

    Q2_0 = 42
    F8_E4M3 = 43


QuantType = GGMLQuantizationType | ExtraType

TYPES: dict[int, QuantType] = {qtype.value: qtype for kind in (GGMLQuantizationType, ExtraType) for qtype in kind}

# The weights in a block, and its bytes.
BLOCK_SIZES: dict[QuantType, tuple[int, int]] = GGML_QUANT_SIZES | {ExtraType.Q2_0: (64, 18), ExtraType.F8_E4M3: (1, 1)}


def quant_type(number: int) -> QuantType:
    if number not in TYPES:
        raise ValueError(f"{number!r} is not the number of a GGML type.")
    return TYPES[number]
