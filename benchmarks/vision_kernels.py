"""Time the vision tower's largest matmul and its attention, for four tiles, in each arithmetic that there is here.

    python benchmarks/vision_kernels.py

The ways take turns, and each figure is the best of three. torch's int8 matmul is given its operands already rounded.
On a processor with AMX, torch uses that for bfloat16 and int8.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType

from mllama_gguf.quant import int8, library, native
from mllama_gguf.quant.attention import attention

TOKENS, WIDTH, INNER, HEADS = 6432, 1280, 5120, 16
F16 = GGMLQuantizationType.F16.value


def report(name: str, operations: int, ways: dict[str, Callable[[], object]]) -> None:
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(3):
        for way, run in ways.items():
            start = time.perf_counter()
            run()
            best[way] = min(best[way], time.perf_counter() - start)
    print(f"{name}:", ", ".join(f"{way} {operations / seconds / 1e9:.0f}" for way, seconds in best.items()))


def main() -> None:
    print(f"torch {torch.__version__}, {library.instruction_set()} kernels. Billions of operations a second.")
    x, weight = torch.randn(1, TOKENS, WIDTH), torch.randn(INNER, WIDTH)
    packed = weight.half().view(torch.uint8)
    (x_16, weight_16), (x_8, weight_8) = ((x[0].to(kind), weight.to(kind)) for kind in (torch.bfloat16, torch.int8))
    matmuls = {
        "our int8": lambda: int8.linear(x, [packed], [F16], [], [], []),
        "our float32": lambda: native.linear(x, packed, F16),
        "torch's int8": lambda: torch._int_mm(x_8, weight_8.T),
        "torch's bfloat16": lambda: F.linear(x_16, weight_16),
    }
    report("Matmul", 2 * TOKENS * WIDTH * INNER, matmuls)

    q, bias = x.unflatten(-1, (HEADS, -1)), torch.zeros(1, TOKENS)
    k = q.transpose(1, 2)
    k_16 = k.bfloat16()
    attentions = {
        "our int8": lambda: int8.attention(q, q, q, bias[None], bias[0].long()),
        "our float32": lambda: attention(q, k, k, None, bias),
        "torch's bfloat16": lambda: F.scaled_dot_product_attention(k_16, k_16, k_16),
    }
    report("Attention", 4 * TOKENS * TOKENS * WIDTH, attentions)


if __name__ == "__main__":
    main()
