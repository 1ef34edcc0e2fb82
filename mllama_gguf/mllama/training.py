"""The loss, and gradient checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mllama_gguf.internals import checkpointing_function
from mllama_gguf.mllama.config import TextConfig
from mllama_gguf.quant import library

IGNORE_INDEX = -100


class Checkpointing(nn.Module):
    """A module whose layers may keep only their inputs, and run again in the backward pass."""

    gradient_checkpointing = False  # diffusers' `enable_gradient_checkpointing` sets it.

    def checkpointed(self, layer: Callable[..., Any], *args: Any) -> Any:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return checkpointing_function(self)(layer, *args)
        return layer(*args)


def recompute(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The reentrant kind of checkpoint would give an adapter no gradient unless the layer's input needed one."""
    options.pop("use_reentrant", None)

    def run(x: Tensor, *others: Any) -> Any:
        # Autograd's small nodes pin the holes that a layer's activations leave: 0.2 GB for each of the 11B's tower.
        if x.is_cpu and not torch.compiler.is_compiling():
            library.release_memory()
        return layer(x, *others)

    return checkpoint(run, *args, use_reentrant=False, **options)


def causal_lm_loss(
    logits: Tensor, labels: Tensor, attention_mask: Tensor | None, config: TextConfig, count: int | Tensor | None
) -> Tensor:
    """The cross-entropy of each token's logits with the next label, summed, over `count` or the number of labels.

    Padding neither predicts nor is predicted, so a row has the same loss in any batch.
    """
    if labels.shape != logits.shape[:2]:
        raise ValueError(
            f"labels must have the shape {tuple(logits.shape[:2])}, one for each token that gets logits, "
            f"got {tuple(labels.shape)}."
        )
    targets = labels[:, 1:].to(logits.device)
    if attention_mask is not None:
        padding = attention_mask.to(logits.device) == 0
        targets = targets.masked_fill(padding[:, :-1] | padding[:, 1:], IGNORE_INDEX)
    targets = F.pad(targets, (0, 1), value=IGNORE_INDEX).flatten()
    targets = targets.masked_fill((config.vocab_size <= targets) & (targets < config.embedding_rows), IGNORE_INDEX)
    total = F.cross_entropy(logits.flatten(0, 1), targets, ignore_index=IGNORE_INDEX, reduction="sum")
    if count is None:
        count = (targets != IGNORE_INDEX).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
