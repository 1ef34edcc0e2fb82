"""Runs the attention modules of transformers and diffusers on the CPU kernels.

diffusers' dispatch takes no back end from outside, and its older processors call torch directly. transformers takes
one under a new name, but TRL and its own batching then no longer see "sdpa", and change what they do. So each module
runs within `NativeAttention`, whichever processor or implementation it has or is given later.
"""

from typing import Any

from torch import Tensor, nn

from mllama_gguf.internals import has_function_modes
from mllama_gguf.packing.mixin import Mixin
from mllama_gguf.quant.layers import Kernels, Precision, use_native, uses_int8
from mllama_gguf.quant.sdpa import NativeAttention


class OnKernels(Mixin):
    attends_in_int8: bool
    attends_in_decoding: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        fits = isinstance(x, Tensor) and x.is_cpu and x.ndim > 1 and (x.shape[-2] > 1 or self.attends_in_decoding)
        if not fits or has_function_modes():  # Another may want the same call, as diffusers' perturbed attention does.
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        with NativeAttention(self.attends_in_int8):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


def use_attention(module: nn.Module, kernels: Kernels, precision: Precision, *, in_decoding: bool = False) -> None:
    """It attends in int8 if its own matrices multiply so. A decoding step gains only over an image's many keys."""
    OnKernels.mix_into(module, wanted=use_native(kernels) and precision != "full")
    vars(module).update(attends_in_int8=uses_int8(module), attends_in_decoding=in_decoding)
