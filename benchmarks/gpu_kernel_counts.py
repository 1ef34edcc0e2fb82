"""For `gpu_budget.py`: counts in the machine code of the decoding matmuls and of the int8 GEMM."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from harness import Check, at_least, at_most
from machine_code import CARDS, stand_in
from mllama_gguf.quant.gpu import decoder_operators, gemm, linear_operators
from simulated_gpu import Launch

# Instructions for each weight. Those of Q4_K and Q6_K are near llama.cpp's. Another type gets the budget of
# the one with as many bits, or with fewer, since it has as long for each weight. Q5_K lies between.
INSTRUCTIONS = {"Q4_K": 5.6, "Q4_0": 5.6, "Q5_K": 7.0, "Q6_K": 8.5, "Q8_0": 8.5}
TOKENS = {1: "1 token", 8: "8 tokens"}
WIDTH, FFN, KV_HEADS, HEAD_SIZE = 4096, 14336, 8, 128


def empty_matrix(qtype: GGMLQuantizationType, rows: int, length: int) -> torch.Tensor:
    count, size = GGML_QUANT_SIZES[qtype]
    return torch.empty(rows, length // count * size, dtype=torch.uint8, device="meta")


class Matmul(NamedTuple):
    """The counts of one loop of one compiled kernel."""

    case: str
    qtype: str
    tokens: int
    instructions: float
    registers: int
    spilled_bytes: int
    barriers: int
    load_bits: int


def layer_matmuls(target: int, name: str, tokens: int) -> list[Matmul]:
    """Those of the 11B's fused layers."""
    qtype, dtype = GGMLQuantizationType[name], CARDS[target].dtype
    with torch.device("meta"):
        x, wide = torch.empty(tokens, 1, WIDTH, dtype=dtype), torch.empty(tokens, 1, FFN, dtype=dtype)
        lengths, slots = torch.ones(tokens, 1, dtype=torch.long), torch.ones(tokens, 1024, dtype=torch.long)
        pools = [torch.empty(1, KV_HEADS, 128, HEAD_SIZE, dtype=dtype) for _ in range(2)]
        cache = torch.empty(tokens, 1, 2, HEAD_SIZE // 2, 2), lengths, slots, *pools
    q, k, up = (empty_matrix(qtype, rows, WIDTH) for rows in (WIDTH, KV_HEADS * HEAD_SIZE, FFN))
    cases = ["output", "down", "swiglu", "qkv"]
    with stand_in(target) as launches:
        decoder_operators.project(x, q, qtype.value, x, x.new_ones(1), lengths)
        decoder_operators.project(wide, empty_matrix(qtype, WIDTH, FFN), qtype.value, x, None, None)
        decoder_operators.swiglu(x, up, up, qtype.value)
        decoder_operators.qkv(x, [q, k, k], qtype.value, qtype.value, *cache)
        if name in ("Q4_K", "Q5_K"):  # As in half of the layers of the usual mixes.
            cases.append("qkv with Q6_K")
            six = GGMLQuantizationType.Q6_K
            decoder_operators.qkv(x, [q, k, empty_matrix(six, len(k), WIDTH)], qtype.value, six.value, *cache)
    return [count for each in zip(cases, launches, strict=True) for count in _loop_counts(*each)]


def _loop_counts(case: str, launch: Launch) -> Iterator[Matmul]:
    """The instructions before and after the loop count too. Of two loops, the longer is that of the wider type."""
    code, given = launch.code, launch.arguments
    passes = given["length"] // (256 * given["W"])
    weights = 128 * passes  # A thread takes a quarter of a span of two rows.
    types = dict.fromkeys(GGMLQuantizationType(given[name]).name for name in ("qtype", "v_type") if name in given)
    for qtype, loop in zip(types, code.loops, strict=True):
        bits = min(next((size for size in (128, 64) if f".{size}" in each), 32) for each in loop.starting("LDG"))
        instructions = (passes * len(loop.body) + loop.around) / weights
        fields = instructions, code.registers, code.spilled_bytes, len(loop.starting("BAR")), bits
        yield Matmul(f"{case}, {given['W']} warps", qtype, given["tokens"], *fields)


def matmul_counts(matmuls: list[Matmul]) -> dict[str, Check]:
    counts = {}
    for (name, budget), (tokens, label) in itertools.product(INSTRUCTIONS.items(), TOKENS.items()):
        if own := [each.instructions for each in matmuls if (each.qtype, each.tokens) == (name, tokens)]:
            counts[f"Instructions a weight, {name}, {label}"] = at_most(max(own), budget)
    return counts | {
        "Registers": at_most(max(each.registers for each in matmuls), 80),
        "Bytes spilled from registers": at_most(max(each.spilled_bytes for each in matmuls), None),
        "Barriers in the loop": at_most(max(each.barriers for each in matmuls), 0),
        "Narrowest load in the loop, bits": at_least(min(each.load_bits for each in matmuls), 128),
    }


def gemm_counts(target: int) -> dict[str, Check]:
    """The worst of the tiles that the trial times, for a layer of Flux."""
    x, qtype = torch.empty(4096, 3072, dtype=CARDS[target].dtype, device="meta"), GGMLQuantizationType.Q4_K
    with stand_in(target) as launches:
        linear_operators.linear(x, empty_matrix(qtype, 3072, 3072), qtype.value, x[0], 1)
    codes = {each.code for each in launches if each.kernel is gemm.multiply}
    loops = [max(code.loops, key=lambda loop: len(loop.starting("IMMA", "IGMMA"))) for code in codes]
    return {
        "int8 GEMM: IMMA or IGMMA in the loop": at_least(min(len(each.starting("IMMA", "IGMMA")) for each in loops), 1),
        "int8 GEMM: registers": at_most(max(code.registers for code in codes), None),
        "int8 GEMM: spills in the loop": at_most(max(len(each.starting("STL", "LDL")) for each in loops), 0),
    }
