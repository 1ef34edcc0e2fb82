"""Count what a decoding step would cost on a GPU, with no GPU, and exit with 1 if a count is over its budget.

    python benchmarks/gpu_budget.py [--targets 80 89 90] [--types Q4_K ...] [--verbose]

The step is the engine's own, for the 11B in Q4_K_M and bfloat16 after a four-tile image, with its kernels listed and
not run. The matmuls are compiled for each target, at the 11B's shapes and with every tile size that tuning may choose,
and the worst is shown. These are counts and not times: where there is a GPU, `on_gpu.py` overrules them.
"""

import itertools
import math
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple
from unittest import mock

import torch
import triton
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import harness
import make_full_size
from harness import Check, Rows, at_least, at_most, log, repeat, seconds
from machine_code import Launch, MachineCode, held_launches
from mllama_gguf import MllamaPipeline
from mllama_gguf.engine import graphs, inputs, runner, sampling, worker
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.sampling import Sample
from mllama_gguf.pipeline import client_of
from mllama_gguf.quant.gpu import operators, trial
from simulated_gpu import Graph, cpu_as_gpu, use_triton

# Instructions for each weight. Those of Q4_K and Q6_K are near llama.cpp's. Another type gets the budget of
# the one with as many bits, or with fewer, since it has as long for each weight. Q5_K lies between.
INSTRUCTIONS = {"Q4_K": 5.6, "Q4_0": 5.6, "Q5_K": 7.0, "Q6_K": 8.5, "Q8_0": 8.5}
WIDTH, FFN, KV_HEADS, HEAD_SIZE, TILES = 4096, 14336, 8, 128, 4
_ALLOCATORS = "empty", "new_empty", "empty_like", "_unsafe_view"


class Count(NamedTuple):
    name: str
    value: float
    budget: float | None = None
    is_minimum: bool = False

    @property
    def check(self) -> Check:
        return (at_least if self.is_minimum else at_most)(self.value, self.budget)

    @property
    def misses(self) -> bool:
        return not self.check.met


class Operators(TorchDispatchMode):
    """Lists what the host dispatches, and what the package's operators dispatch in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mllama_gguf":
            with self:
                return torch._library.custom_ops.OPDEFS[operator.name()]._init_fn(*args, **kwargs or {})
        self.calls.append(operator)
        return operator(*args, **kwargs or {})


class _IdleGraph(Graph):
    def replay(self) -> None:
        self.replays += 1


def _pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Two operators, for the pinning and the upload that a CPU skips."""
    return tensor.clone().clone()


def _no_encoding(model_runner: runner.ModelRunner, image: object) -> list[KeyValues]:
    network = model_runner.network
    shape = 2, 1, KV_HEADS, TILES * network.v.config.tile_tokens, HEAD_SIZE
    return [KeyValues(*torch.zeros(shape, dtype=torch.bfloat16)) for _ in network.text_config.cross_layers]


def step_counts(file: Path) -> Iterator[Count]:
    pipe = MllamaPipeline.from_single_file(file, device="cpu", dtype=torch.bfloat16, kernels="torch", draft=False)
    use_triton(pipe.model)
    client, generator = client_of(pipe), torch.Generator().manual_seed(0)
    with (
        cpu_as_gpu(_IdleGraph) as captured,
        held_launches() as launches,
        mock.patch.object(trial, "_verdict", return_value=True),
        mock.patch.object(runner.ModelRunner, "encode", _no_encoding),
        mock.patch.object(inputs, "pinned", _pinned),
        mock.patch.object(graphs, "pinned", _pinned),
        client.engine.step_lock.exclusive(),
    ):
        prompts = client.prompts("Hi", Image.new("RGB", (1120, 1120)))
        (request,) = client.requests(prompts, {"generator": generator}, ignore_eos=True)
        client.engine.add([request])
        while len(request.answer.tokens) < 3:
            client.engine.step()
        (graph,), replays = captured, captured[0].replays
        with Operators() as host:
            client.engine.step()
        download = 1  # Of the tokens, which a CPU skips.
        yield Count("Operators on the host", len(host.calls) + graph.replays - replays + download, 50)

        launches.clear()
        with Operators() as captured_step:
            for operator, args, kwargs, _ in graph.calls:
                operator(*args, **kwargs)
        others = [each for each in captured_step.calls if not each.is_view and each._opname not in _ALLOCATORS]
        yield Count("Kernel launches in the graph", len(launches) + len(others), 330)
        yield Count("Thread blocks that read 6,404 image keys", min(_blocks_reading_images(launches)), 128, True)

        draws = repeat("noise", lambda: seconds(lambda: sampling.uniform(1, generator).tolist()), 5)
        yield Count("Host time for seeded noise, ms", 1e3 * float(draws), 0.1)
        with mock.patch.object(worker, "sample", lambda *_: [Sample(0, None)]):
            steps = repeat("step", lambda: seconds(client.engine.step), 50)
        yield Count("Host time between steps, ms", 1e3 * float(steps))


def _blocks_reading_images(launches: list[Launch]) -> Iterator[int]:
    for kernel, (splits, heads, _), arguments in (each for each in launches if each.arguments.get("norm") is not None):
        length = int(arguments["lengths"])
        assert length == 6404
        for tile in kernel.tiles:
            yield heads * math.ceil(length / (math.ceil(length / splits / tile["KEYS"]) * tile["KEYS"]))


def layer_matmuls(qtype: GGMLQuantizationType, tokens: int, dtype: torch.dtype = torch.bfloat16) -> dict[str, Launch]:
    """The launches of the fused layers, by what they multiply."""

    def matrix(rows: int, length: int, kind: GGMLQuantizationType = qtype) -> torch.Tensor:
        count, size = GGML_QUANT_SIZES[kind]
        return torch.empty(rows, length // count * size, dtype=torch.uint8)

    x, wide = torch.empty(tokens, 1, WIDTH, dtype=dtype), torch.empty(tokens, 1, FFN, dtype=dtype)
    lengths, slots = torch.ones(tokens, 1, dtype=torch.long), torch.ones(tokens, 1024, dtype=torch.long)
    pools = [torch.empty(1, KV_HEADS, 128, HEAD_SIZE, dtype=dtype) for _ in range(2)]
    cache = torch.empty(tokens, 1, 2, HEAD_SIZE // 2, 2), lengths, slots, *pools
    q, k = matrix(WIDTH, WIDTH), matrix(KV_HEADS * HEAD_SIZE, WIDTH)
    names = ["output", "down", "swiglu", "qkv"]
    with held_launches() as launches:
        operators.project(x, q, qtype, x, x.new_ones(1), lengths)
        operators.project(wide, matrix(WIDTH, FFN), qtype, x, None, None)
        operators.swiglu(x, matrix(FFN, WIDTH), matrix(FFN, WIDTH), qtype)
        operators.qkv(x, [q, k, k], qtype, qtype, *cache)
        if qtype.name in ("Q4_K", "Q5_K"):  # As in half of the layers of the usual mixes.
            names.append("qkv with Q6_K")
            six = GGMLQuantizationType.Q6_K
            operators.qkv(x, [q, k, matrix(len(k), WIDTH, six)], qtype, six, *cache)
    return dict(zip(names, launches, strict=True))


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


def loop_counts(case: str, launch: Launch, target: int, tile: dict) -> list[Matmul]:
    """The instructions before and after the loop count too. Of two loops, the longer is that of the wider type."""
    code, given, counts = MachineCode(launch.compiled(target, tile)), launch.arguments, []
    passes = given["length"] // (256 * tile["W"])
    weights = 128 * passes  # A thread takes a quarter of a span of two rows.
    types = dict.fromkeys(GGMLQuantizationType(given[name]).name for name in ("qtype", "v_type") if name in given)
    for qtype, loop in zip(types, sorted(code.loops, key=lambda loop: len(loop.body)), strict=True):
        loads = [each for each in loop.body if each.startswith("LDG")]
        bits = min(next((size for size in (128, 64) if f".{size}" in each), 32) for each in loads)
        barriers = sum(each.startswith("BAR") for each in loop.body)
        fields = (passes * len(loop.body) + loop.around) / weights, code.registers, code.spilled_bytes, barriers, bits
        counts.append(Matmul(f"{case}, {tile['W']} warps", qtype, given["tokens"], *fields))
    return counts


def matmul_counts(target: int, name: str, tokens: int) -> list[Matmul]:
    launches = layer_matmuls(GGMLQuantizationType[name], tokens).items()
    jobs = [(case, launch, target, tile) for case, launch in launches for tile in launch.kernel.tiles]
    return [count for job in jobs for count in loop_counts(*job)]


def target_counts(matmuls: list[Matmul]) -> Iterator[Count]:
    for (name, budget), (tokens, label) in itertools.product(INSTRUCTIONS.items(), [(1, "1 token"), (8, "8 tokens")]):
        if own := [each.instructions for each in matmuls if (each.qtype, each.tokens) == (name, tokens)]:
            yield Count(f"Instructions a weight, {name}, {label}", max(own), budget)
    yield Count("Registers", max(each.registers for each in matmuls), 80)
    yield Count("Bytes spilled from registers", max(each.spilled_bytes for each in matmuls))
    yield Count("Barriers in the loop", max(each.barriers for each in matmuls), 0)
    yield Count("Narrowest load in the loop, bits", min(each.load_bits for each in matmuls), 128, True)


def all_counts(targets: Sequence[int], types: Sequence[str], verbose: bool) -> Iterator[dict[str, list[Count]]]:
    """Tables, each of columns by their headings."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        make_full_size.write(file := Path(folder, "11b.gguf"), make_full_size.SIZES["11b"], hollow=True)
        yield {"Any GPU": list(step_counts(file))}

    jobs = list(itertools.product(targets, types, (1, 8)))
    matmuls: dict[int, list[Matmul]] = {target: [] for target in targets}
    workers = min(len(jobs), multiprocessing.cpu_count(), 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        done = zip(jobs, pool.map(matmul_counts, *zip(*jobs, strict=True)), strict=True)
        for (target, *_), counts in tqdm(done, "Compiling", len(jobs), leave=False, disable=verbose or None):
            matmuls[target] += counts
            for each in counts if verbose else ():
                log({"target": target, **each._asdict()})
    yield {f"sm_{target}": list(target_counts(own)) for target, own in matmuls.items()}


def gpu_budget(
    *,
    targets: Sequence[int] = (80, 89, 90),
    types: Sequence[Literal[*INSTRUCTIONS]] = tuple(INSTRUCTIONS),
    verbose: bool = False,
) -> Rows:
    yield {"torch": torch.__version__, "Triton": triton.__version__}
    for table in all_counts(targets, types, verbose):
        for counts in zip(*table.values(), strict=True):
            yield {"": counts[0].name} | {heading: count.check for heading, count in zip(table, counts, strict=True)}


def main() -> int:
    return harness.main(gpu_budget)


if __name__ == "__main__":
    raise SystemExit(main())
