"""Runs the attention modules of transformers and diffusers on the CPU kernels, or on an old GPU's fused one.

diffusers' dispatch takes no back end from outside, and its older processors call torch directly. transformers takes
one under a new name, but TRL and its own batching then no longer see "sdpa", and change what they do. So each module
runs within a function mode, whichever processor or implementation it has or is given later.
"""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mllama_gguf.internals import has_function_modes
from mllama_gguf.packing.mixin import Mixin
from mllama_gguf.quant import gpu
from mllama_gguf.quant.layers import Kernels, Precision, use_native, uses_int8
from mllama_gguf.quant.sdpa import NativeAttention, WideAttention


class OnKernels(Mixin):
    attends_natively = True
    attends_in_int8: bool
    attends_in_decoding: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(x, Tensor) or (mode := self._mode_for(x)) is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        with mode:
            return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _mode_for(self, x: Tensor) -> TorchFunctionMode | None:
        if gpu.is_gpu(device := x.device):
            return None if gpu.attention_dtype(x.dtype, device) == x.dtype else WideAttention()
        fits = self.attends_natively and x.is_cpu and x.ndim > 1 and (x.shape[-2] > 1 or self.attends_in_decoding)
        # Another mode may want the same call, as diffusers' perturbed attention does.
        return NativeAttention(self.attends_in_int8) if fits and not has_function_modes() else None


def use_attention(module: nn.Module, kernels: Kernels, precision: Precision, *, in_decoding: bool = False) -> None:
    """It attends in int8 if its own matrices multiply so. A decoding step gains only over an image's many keys.

    The options concern only a CPU. Any model may yet be cast and moved to an old GPU.
    """
    OnKernels.mix_into(module)
    natively = use_native(kernels) and precision != "full"
    vars(module).update(attends_natively=natively, attends_in_int8=uses_int8(module), attends_in_decoding=in_decoding)
