"""Compiles the Triton kernels for a GPU that is not here. Triton's interpreter must be off."""

import triton
from gguf import GGML_QUANT_SIZES
from triton.backends.compiler import GPUTarget

from mllama_gguf.quant.gpu import kernels


def build(name, qtype, dtype, capability, length=4096, kernel=None):
    """`dtype` is in Triton's spelling. Pointers are aligned, as torch's are."""
    kernel, (weights, size), (r, g) = kernel or getattr(kernels, name), GGML_QUANT_SIZES[qtype], kernels.TILES[name]
    if name == "few_tokens" and dtype != "bf16":
        g = kernels.G_WITHOUT_MATRIX_UNITS
    constants = {"row_bytes": length // weights * size, "length": length, "qtype": qtype.value, "R": r, "G": g}
    constants = {
        key: value for key, value in (constants | {"T": kernels.DOT_TOKENS}).items() if key in kernel.arg_names
    }
    types = {"x": f"*{dtype}", "out": f"*{dtype}", "packed": "*u8", "rows": "i32", "tokens": "i32"}
    signature = {key: types.get(key, "constexpr") for key in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32))
