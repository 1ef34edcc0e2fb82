"""For `gpu_budget.py`: counts of what the engine issues for the 11B in Q4_K_M, with a four-tile image."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

import make_full_size
from gpu_kernel_counts import HEAD_SIZE, KV_HEADS
from harness import Check, at_least, at_most, repeat, seconds
from machine_code import CARDS, stand_in, uncompiled
from mllama_gguf import MllamaPipeline
from mllama_gguf.apps.warmup import _one_layer_of_each_kind
from mllama_gguf.engine import graphs, inputs, runner, sampling, worker
from mllama_gguf.engine.batch import KeyValues
from mllama_gguf.engine.sampling import Sample
from mllama_gguf.mllama import planner
from mllama_gguf.mllama.client import Client
from mllama_gguf.pipeline import client_of
from simulated_gpu import Graph, Launch, Operators, cpu_as_gpu, held_launches, use_triton

IMAGE_KEYS = 6404


class _IdleGraph(Graph):
    def replay(self) -> None:
        self.replays += 1


def hollow_11b(folder: Path) -> Path:
    make_full_size.write(file := folder / "11b.gguf", make_full_size.SIZES["11b"], hollow=True)
    return file


def _loaded(file: Path, target: int) -> MllamaPipeline:
    """With the back ends of a GPU, and none of the CPU's."""
    pipe = MllamaPipeline.from_single_file(file, device="cpu", dtype=CARDS[target].dtype, kernels="torch", draft=False)
    use_triton(pipe.model)
    planner.allow(pipe.model, "torch", with_int8=True)
    use_triton(pipe.model)
    return pipe


def _start_answer(client: Client, generator: torch.Generator | None = None) -> None:
    """As far as the first replay of a graph."""
    prompts = client.prompts("What is in this image?", Image.new("RGB", (1120, 1120)))
    (request,) = client.requests(prompts, {"generator": generator}, ignore_eos=True)
    client.engine.add([request])
    while len(request.answer.tokens) < 3:
        client.engine.step()


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Two operators, for the pinning and the upload that a CPU skips."""
    return tensor.clone().clone()


def _no_encoding(model_runner: runner.ModelRunner, image: object) -> list[KeyValues]:
    shape, network = (2, 1, KV_HEADS, IMAGE_KEYS, HEAD_SIZE), model_runner.network
    return [KeyValues(*torch.zeros(shape, dtype=network.dtype)) for _ in network.text_config.cross_layers]


def step_counts(file: Path, target: int = 90) -> dict[str, Check]:
    """Of a decoding step. They are the same for any target."""
    pipe, generator = _loaded(file, target), torch.Generator().manual_seed(0)
    client = client_of(pipe)
    with (
        stand_in(target),
        cpu_as_gpu(_IdleGraph) as captured,
        held_launches() as launches,
        mock.patch.object(runner.ModelRunner, "encode", _no_encoding),
        mock.patch.object(inputs, "pinned", _pinned),
        mock.patch.object(graphs, "pinned", _pinned),
        client.engine.step_lock.exclusive(),
    ):
        _start_answer(client, generator)
        (graph,), replays = captured, captured[0].replays
        with Operators() as host:
            client.engine.step()
        on_host = len(host.calls) + graph.replays - replays + 1  # And the tokens' download, which a CPU skips.

        launches.clear()
        with Operators() as step:
            for operator, args, kwargs, _ in graph.calls:
                operator(*args, **kwargs)
        in_graph = len(launches) + sum(call.is_kernel for call in step.calls)
        blocks = min(_blocks_reading_images(launches))

        draws = repeat("noise", lambda: seconds(lambda: sampling.uniform(1, generator).tolist()), 5)
        with mock.patch.object(worker, "sample", lambda *_: [Sample(0, None)]):
            steps = repeat("step", lambda: seconds(client.engine.step), 50)
    return {
        "Operators on the host": at_most(on_host, 50),
        "Kernel launches in the graph": at_most(in_graph, 330),
        f"Thread blocks that read {IMAGE_KEYS:,} image keys": at_least(blocks, 128),
        "Host time for seeded noise, ms": at_most(1e3 * float(draws), 0.1),
        "Host time between steps, ms": at_most(1e3 * float(steps), None),
    }


def _blocks_reading_images(launches: list[Launch]) -> Iterator[int]:
    for _, (splits, heads, _), given, _ in (each for each in launches if each.arguments.get("is_normed")):
        assert int(given["lengths"]) == IMAGE_KEYS
        yield heads * math.ceil(IMAGE_KEYS / (math.ceil(IMAGE_KEYS / splits / given["KEYS"]) * given["KEYS"]))


def _skipped(module: ModuleType, name: str) -> AbstractContextManager:
    """One of torch's functions, which would take a CPU minutes, gives zeros."""
    function = getattr(module, name)

    def zeros(*args: object, **kwargs: object) -> Tensor:
        args, kwargs = tree_map_only(Tensor, functools.partial(Tensor.to, device="meta"), (args, kwargs))
        return torch.zeros_like(function(*args, **kwargs), device="cpu")

    return mock.patch.object(module, name, zeros)


def first_run_counts(file: Path, target: int) -> dict[str, Check]:
    """Of the first answer, with every tile that int8's trial times."""
    pipe = _loaded(file, target)
    client = client_of(pipe)
    with (
        stand_in(target),
        cpu_as_gpu(_IdleGraph),
        uncompiled() as kernels,
        _one_layer_of_each_kind(client.network.tower),
        _skipped(F, "linear"),
        _skipped(F, "scaled_dot_product_attention"),
        _skipped(torch, "_int_mm"),
        mock.patch.object(Tensor, "new_empty", Tensor.new_zeros),  # No kernel writes its result.
        client.engine.step_lock.exclusive(),
    ):
        _start_answer(client)
    return {"Kernels that the first run compiles": at_most(len(kernels), 30)}
