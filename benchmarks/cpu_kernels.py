"""Single layers of the 11B's shapes, on the CPU kernels and on torch's.

python benchmarks/cpu_kernels.py {native,plain,compiled} [--types Q4_K ...]
python benchmarks/cpu_kernels.py vision
python benchmarks/cpu_kernels.py builds avx2 avx_vnni
python benchmarks/cpu_kernels.py builds vnni vnni:FOLDER/_kernels.abi3.so
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Q
from torch import Tensor

from harness import Rows, alternate, at_least, at_most, main, repeat, seconds
from mllama_gguf.quant import QuantLinear, int8, library
from mllama_gguf.quant.attention import attention
from mllama_gguf.quant.formats import FORMATS
from mllama_gguf.quant.ggml_types import QuantType
from random_weights import random_packed

ROWS, LENGTH = 14336, 4096
TYPES = {qtype.name: qtype for qtype in FORMATS if qtype != Q.F32}
READ_SHARES = dict.fromkeys(["Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"], 0.7)


def setting() -> dict:
    return {"torch": torch.__version__, "threads": torch.get_num_threads(), "kernels": library.instruction_set()}


def matrices(qtype: QuantType, megabytes: int) -> Tensor:
    """uint8 `[layers, rows, bytes per row]`, too large for a processor's cache."""
    packed = torch.from_numpy(random_packed(np.random.default_rng(0), ROWS, LENGTH, qtype))
    return packed.repeat(megabytes * 10**6 // packed.nbytes + 1, 1, 1)


def milliseconds(layers: Sequence[Callable], x: Tensor) -> float:
    """A layer's share of one pass through them all."""
    return 1e3 * sum(seconds(layer, x) for layer in layers) / len(layers)


@torch.no_grad()
def native(*, types: Sequence[Literal[*TYPES]] = (*TYPES,), megabytes: int = 1000, rounds: int = 15) -> Rows:
    """Milliseconds for a 14336 x 4096 layer, and one token's rate against a loop that only reads the same bytes.

    Up to 16 tokens are a batch in decode. 256 are a prefill, which is bound by arithmetic and so takes only two layers.
    """
    yield setting()
    for name in types:
        data = matrices(TYPES[name], megabytes)
        layers = [QuantLinear(matrix, TYPES[name]) for matrix in data]
        reads = {streams: partial(seconds, library.read, data, streams) for streams in library.READ_STREAMS}
        times = alternate({name: partial(milliseconds, layers, torch.randn(1, 1, LENGTH)), **reads}, rounds)
        one_token, reading = float(times[name]), 1e3 * min(float(times[streams]) for streams in reads) / len(data)
        row = {"Type": name, "One token, ms": one_token, "GB/s": data[0].nbytes / one_token / 1e6}
        row["Share of the read rate"] = at_least(reading / one_token, READ_SHARES.get(name))
        passes = {f"{rows} tokens": (layers, torch.randn(rows, 1, LENGTH)) for rows in (2, 4, 8, 16)}
        passes["256 tokens"] = layers[:2], torch.randn(1, 256, LENGTH)
        for label, arguments in passes.items():
            row[label] = float(repeat(label, partial(milliseconds, *arguments), max(rounds // 3, 1)))
        yield row


@torch.no_grad()
def plain(
    *, types: Sequence[Literal[*TYPES]] = ("Q4_K", "Q6_K", "Q8_0", "Q4_0"), megabytes: int = 250, rounds: int = 9
) -> Rows:
    """One token through a 14336 x 4096 layer with kernels="torch", compiled and eager, against the native kernels."""
    yield setting()
    x = torch.randn(1, 1, LENGTH)
    for name in types:
        torch.compiler.reset()
        ways = {
            way: [
                QuantLinear(matrix.clone(), TYPES[name], kernels=kernels) for matrix in matrices(TYPES[name], megabytes)
            ]
            for way, kernels in {"Native, ms": "auto", "Compiled": "torch", "Eager": "torch"}.items()
        }
        ways["Compiled"] = [torch.compile(layer, fullgraph=True) for layer in ways["Compiled"]]
        sides = {way: partial(milliseconds, layers, x) for way, layers in ways.items()}
        alternate(sides, 1)
        times = alternate(sides, rounds)
        yield {"Type": name, **times, "Compiled over native": at_most(times["Compiled"] / times["Native, ms"], 20)}


@torch.no_grad()
def compiled(*, types: Sequence[Literal[*TYPES]] = (*TYPES,), megabytes: int = 150, rounds: int = 5) -> Rows:
    """One token through a compiled 14336 x 4096 layer with kernels="torch", for each type against Q4_K."""
    yield setting()
    x = torch.randn(1, 1, LENGTH)

    def side(qtype: QuantType) -> Callable[[], float]:
        layers = [QuantLinear(matrix.clone(), qtype, kernels="torch") for matrix in matrices(qtype, megabytes)]
        timed = partial(milliseconds, [torch.compile(layer, fullgraph=True, dynamic=False) for layer in layers], x)
        with torch._dynamo.config.patch(recompile_limit=len(TYPES)):
            timed()
        return timed

    q4_k = side(Q.Q4_K)
    for name in types:
        times = alternate({"Milliseconds": side(TYPES[name]), "Q4_K": q4_k}, rounds)
        yield {"Type": name, **times, "Over Q4_K": at_most(times["Milliseconds"] / times["Q4_K"], 2)}


@torch.no_grad()
def vision(*, tokens: int = 6432, rounds: int = 3) -> Rows:
    """The vision tower's largest matmul and its attention, for four tiles, in each arithmetic that there is here.

    A figure is the best round's. torch's int8 matmul is given its operands already rounded. On a processor with AMX,
    torch uses that for bfloat16 and int8.
    """
    yield setting()
    width, inner, heads = 1280, 5120, 16
    x, weight = torch.randn(1, tokens, width), torch.randn(inner, width)
    packed = weight.half().view(torch.uint8)
    (x_16, weight_16), (x_8, weight_8) = ((x[0].to(kind), weight.to(kind)) for kind in (torch.bfloat16, torch.int8))
    matmuls = {
        "our int8": partial(int8.linear, x, [packed], [Q.F16.value], [], [], []),
        "our float32": partial(QuantLinear(packed, Q.F16), x),
        "torch's int8": partial(torch._int_mm, x_8, weight_8.T),
        "torch's bfloat16": partial(F.linear, x_16, weight_16),
    }
    q, bias = x.unflatten(-1, (heads, -1)), torch.zeros(1, tokens)
    k = q.transpose(1, 2)
    attentions = {
        "our int8": partial(int8.attention, q, q, q, bias[None], bias[0].long()),
        "our float32": partial(attention, q, k, k, None, bias),
        "torch's bfloat16": partial(F.scaled_dot_product_attention, *[k.bfloat16()] * 3),
    }
    for name, ways, operations in ("Matmul", matmuls, 2 * inner), ("Attention", attentions, 4 * tokens):
        for way, times in alternate({way: partial(seconds, call) for way, call in ways.items()}, rounds).items():
            rate = operations * tokens * width / min(times) / 1e9
            yield {"": name, "Arithmetic": way, "Billions of operations a second": rate}


def seconds_on(build: str) -> Callable[[Callable], float]:
    name, _, file = build.partition(":")
    loaded = library.load(file) if file else library._library()
    if not (kernels := loaded.mllama_kernels(name.encode())):
        raise SystemExit(f"{build} cannot run here.")

    def timed(call: Callable) -> float:
        with mock.patch.object(library, "run", lambda function, argument: getattr(loaded, function)(kernels, argument)):
            return seconds(call)

    return timed


@torch.no_grad()
def builds(
    first: str,
    second: str,
    *,
    types: Sequence[Literal[*TYPES]] = ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "F16"),
    megabytes: int = 200,
    rounds: int = 7,
) -> Rows:
    """Milliseconds on two builds of the kernels, and the second's speed over the first's.

    A build is an instruction set. After a colon may come the path of another library, such as a wheel's.
    """
    yield setting() | {"kernels": f"{first} and {second}"}
    timers = seconds_on(first), seconds_on(second)

    def compare(work: str, call: Callable, calls: int = 1) -> dict:
        times = alternate({side: partial(timed, call) for side, timed in enumerate(timers)}, rounds)
        first_ms, second_ms = (1e3 * float(each) / calls for each in times.values())
        return {"Work": work, "First": first_ms, "Second": second_ms, "Speed": times[0] / times[1]}

    with mock.patch.object(library, "multiplies_floats_best", lambda: True):
        for name in types:
            layers = [QuantLinear(matrix, TYPES[name]) for matrix in matrices(TYPES[name], megabytes)]
            for tokens, some in (1, layers), (4, layers), (256, layers[:1]):
                x = torch.randn(1, tokens, LENGTH)
                yield compare(f"{name}, {tokens} x {LENGTH}", partial(milliseconds, some, x), len(some))
    cache = torch.randn(1, 8, 4096, 128).half()
    for queries in 1, 256:
        q = torch.randn(1, queries, 32, 128)
        yield compare(f"Attention, {queries} x 4096", partial(attention, q, cache, cache, None, None))
    x, packed = torch.randn(1, 3216, 1280), torch.randn(5120, 1280).half().view(torch.uint8)
    yield compare("int8 matmul", partial(int8.linear, x, [packed], [Q.F16.value], [], [], []))
    q, bias = x.unflatten(-1, (16, -1)), torch.zeros(1, 1, x.shape[1])
    yield compare("int8 attention", partial(int8.attention, q, q, q, bias, bias[0, 0].long()))


if __name__ == "__main__":
    raise SystemExit(main(native, plain, compiled, vision, builds))
