"""For `gpu_budget.py`: the bytes that a step of FLUX.1-dev moves in its packed layers, counted on `meta`.

Each launch and each of torch's operators reads its operands and writes its results once. A previous release runs this
too, so it needs nothing of the package but `load_transformer` and the means to skip its trials.
"""

import importlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from mllama_gguf import load_transformer
from mllama_gguf.quant import QuantLinear, gpu
from mllama_gguf.quant.gpu import support, trial
from simulated_gpu import Launch, Operators, held_launches


def _without_trials(target: int) -> AbstractContextManager:
    if not hasattr(trial, "works"):
        return importlib.import_module("machine_code").stand_in(target)
    # A release that tries its kernels on samples. Its choices are the same for any target.
    importlib.import_module("mllama_gguf.quant.gpu.operators")
    return mock.patch.object(trial, "works", lambda *_: True)


def _operands(launch: Launch) -> Iterable[Tensor]:
    """A tensor that stands in for an unused argument counts once."""
    given = launch.arguments
    if sample := given.get("SAMPLE"):  # It reads only so many tokens and rows.
        given = given | {name: given[name].flatten(0, -2)[:sample] for name in ("x", "packed")}
    return {each for each in given.values() if isinstance(each, Tensor)}


def _layer_calls(model: nn.Module, inputs: dict[str, Any]) -> list[tuple[QuantLinear, Tensor]]:
    calls = []
    with ExitStack() as hooks:
        # An old GPU widens attention outside autocast, which `meta` does not have.
        hooks.enter_context(mock.patch.object(gpu, "attention_dtype", lambda dtype, _: dtype, create=True))
        for each in model.modules():
            if isinstance(each, QuantLinear):
                hooks.enter_context(each.register_forward_pre_hook(lambda layer, args: calls.append((layer, *args))))
        model(**inputs)
    return calls


def layer_bytes(model: nn.Module, inputs: dict[str, Any], target: int) -> int:
    with _without_trials(target), mock.patch.object(support, "DEVICE_TYPES", ("meta",)), held_launches() as launches:
        with Operators():  # So that int8's trials run in this step, which is not counted.
            calls = _layer_calls(model, inputs)
        launches.clear()
        with Operators() as operators:
            for layer, x in calls:
                layer(x)
    groups = [*map(_operands, launches), *(call.tensors for call in operators.calls if call.is_kernel)]
    return sum(tensor.nbytes for group in groups for tensor in group)


@torch.no_grad()
def step_bytes(file: str, inputs: str, targets: list[int], options: dict[str, str]) -> list[int]:
    """`inputs` is a file of the step's keywords, and `options` are the loader's."""
    model = load_transformer(file, config=Path(file).parent, device="cpu", dtype=torch.bfloat16, **options)
    state = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)  # A release's packed parameters may refuse `.to("meta")`.
    return [layer_bytes(model, torch.load(inputs, map_location="meta"), target) for target in targets]
