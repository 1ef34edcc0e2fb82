"""An image's way through the int8 operators. The modules in `vision.py` and `text.py` define what these compute."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from mllama_gguf.errors import warn_once
from mllama_gguf.mllama.attention import Attention, grouped_biases
from mllama_gguf.mllama.backends.matrices import is_native_matrix, unwrapped
from mllama_gguf.packing.hooks import is_plain
from mllama_gguf.quant import int8
from mllama_gguf.quant.attention import takes

VisionPrecision = Literal["auto", "full"]


def check_vision_precision(precision: object) -> None:
    if precision not in get_args(VisionPrecision):
        raise ValueError(f"vision_precision must be 'auto' or 'full', got {precision!r}.")


class ImageModule(nn.Module):
    """A module that multiplies an image's tokens."""

    low_precision = False  # Whether it may do so in 8 and 16 bits.

    def can_round(self, x: Tensor, *parts: nn.Module) -> bool:
        """Whether the int8 operators are to stand in for these of its parts."""
        if not self.low_precision or not x.is_cpu:
            return False
        if all(map(_is_as_loaded, parts)) and takes(x) and not _needs_gradients(*parts):
            return True
        return not _warn_of_full_precision()

    def multiply(self, linear: nn.Module, x: Tensor) -> Tensor:
        """`linear(x)`, for `x` `[N, tokens, D]`."""
        is_trained = x.requires_grad or _needs_gradients(linear)
        return _through(x, linear) if not is_trained and self.can_round(x, linear) else linear(x)


def allow_low_precision(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, ImageModule):
            module.low_precision = int8.is_available()


def vision_layer(layer: Any, x: Tensor, tile_bias: Tensor, padding_bias: Tensor) -> Tensor:
    """`VisionLayer.forward`."""
    bias, group_of = grouped_biases(tile_bias, padding_bias, x, layer.tile_tokens)
    h = x.flatten(1, 2)
    q, k, v = (
        _through(h, linear, norm=layer.attn_norm).unflatten(-1, (layer.heads, -1))
        for linear in (layer.attn_q, layer.attn_k, layer.attn_v)
    )
    attended = int8.attention(q, k, v, bias, group_of).flatten(2)
    del q, k, v
    h = _through(attended, layer.attn_output, gate=layer.attn_gate, residual=h)
    return _through(h, layer.ffn_up, layer.ffn_down, norm=layer.ffn_norm, gate=layer.ffn_gate, residual=h).view(x.shape)


def _through(
    x: Tensor,
    *linears: nn.Module,
    norm: nn.LayerNorm | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    matrices, loras = unwrapped(linears)
    weights = [matrix.weight for matrix in matrices], [matrix.qtype.value for matrix in matrices]
    biases = matrices[0].bias, matrices[1].bias if len(matrices) > 1 else None
    norm_fields = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    return int8.linear(x, *weights, *loras, *biases, *norm_fields, gate, residual)


def _is_as_loaded(part: Any) -> bool:
    """But for LoRAs."""
    if is_plain(part, nn.LayerNorm) or is_plain(part, Attention):
        return True
    return is_native_matrix(part) and part.in_features <= int8.MAX_LENGTH


def _needs_gradients(*parts: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for part in parts for weight in part.parameters())


@torch.compiler.assume_constant_result
def _warn_of_full_precision() -> bool:
    warn_once(
        "mllama_gguf is encoding images in full precision in some layers, which can take over twice as long. "
        "The 8-bit kernels take no F32 matrices, hooks or gradients, and no adapters but plain LoRAs. "
        "Pass vision_precision='full' if that is what you want."
    )
    return True
