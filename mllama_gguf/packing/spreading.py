"""What happens to a pipeline's model that is too large for the default GPU, and what its user is told."""

from typing import Any

import torch

from mllama_gguf.errors import warn_once
from mllama_gguf.packing.device_map import TOWER, Place, Placement, offloaded_parts
from mllama_gguf.packing.memory import MOST_RESERVED_TOKENS, free_bytes, reserve_for


def plan_if_too_large(model: Any, device: torch.device, dtype: torch.dtype, max_length: int) -> dict[str, Place] | None:
    """That of `device_map="auto"`, with a warning."""
    weights, free, tokens = _bytes(model, [""]), free_bytes(device), min(max_length, MOST_RESERVED_TOKENS)
    if weights + (reserve := reserve_for(model, dtype, tokens)) <= free:
        return None
    plan = Placement.of_free_memory("auto").plan(model, dtype, max_length)
    away = offloaded_parts(plan)
    message = (
        f"{device} has {free / 1e9:.1f} GB free, too little for {weights / 1e9:.1f} GB of weights and "
        f"{reserve / 1e9:.1f} GB to run them, so mllama_gguf places them as device_map='auto' does."
    )
    if decoder := [part for part in away if part not in TOWER]:
        message += f" It copies {_bytes(model, decoder) / 1e9:.1f} GB to the GPU for every token, which is slow."
        message += " A smaller quantization may avoid that."
    elif away:
        message += " The vision tower is copied to the GPU for each image, and the decoder stays there."
    if len({plan[part] for part in plan if part not in away}) == 1:
        left = free - weights + _bytes(model, away) - reserve_for(model, dtype, 0)
        if (room := left // model.text_config.token_bytes(dtype)) < tokens:
            message += f" That leaves room for about {room:,} tokens. For more, offload more with max_memory."
    warn_once(message)
    model.is_spread_by_default = True
    return plan


def _bytes(model: Any, parts: list[str]) -> int:
    return sum(weight.nbytes for part in parts for weight in model.get_submodule(part).parameters())
