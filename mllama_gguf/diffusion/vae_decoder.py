"""The same decoder with less arithmetic and fewer copies, for inference in float32 on a CPU.

Its convolutions run at the processor's peak, so what helps is to leave out products with zeros and with repeated
pixels. Activations have their channels last, which spares oneDNN a copy before and after each convolution. No weight
changes, so what is saved is diffusers' own model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from mllama_gguf.packing.hooks import InstanceMethod, is_plain

# Another's code may take a view that this layout does not allow.
_VAES = "AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLQwenImage", "AutoencoderKLWan"


def speed_up_decoder(vae: Any) -> None:
    if type(vae).__name__ not in _VAES:
        return
    for module in vae.decoder.modules():
        name = type(module).__name__.removeprefix("Wan").removeprefix("QwenImage")
        if name in _FORWARDS:
            _replace(module, "forward", _FORWARDS[name])
        elif name == "Resample" and module.mode.startswith("upsample"):
            _replace(module.resample, "forward", _upsample)
    vae.decoder.conv_out.register_forward_hook(_contiguous)
    if type(vae).__name__ == "AutoencoderKLQwenImage":
        vae.decode = partial(_either, "decode", _decode_image, vae)  # Whoever keeps only this keeps the VAE.


def _replace(module: Any, method: str, ours: Callable[..., Any]) -> None:
    setattr(module, method, InstanceMethod(partial(_either, method, ours), module))


def _either(method: str, ours: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    fits = args and args[0].is_cpu and args[0].dtype == torch.float32 and not torch.is_grad_enabled()
    return (ours if fits else getattr(type(module), method))(module, *args, **kwargs)


def _decode_image(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    """diffusers keeps every convolution's input for the next frame, which is most of the memory."""
    if z.shape[2] > 1 or vae.use_tiling or vae.use_slicing:
        return type(vae).decode(vae, z, return_dict)
    image = vae.decoder(vae.post_quant_conv(z)).clamp(-1, 1)
    return DecoderOutput(sample=image) if return_dict else (image,)


def _contiguous(conv: nn.Module, inputs: object, image: Tensor) -> Tensor:
    return image.contiguous()


def _group_norm(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    """With the channels last, torch's own is off by 1e-5, and by 2e-3 where the mean is 30 deviations."""

    def mean_of_groups(values: Tensor) -> Tensor:
        groups = values.mean(1).view(len(x), 1, norm.num_groups, -1)
        return groups.mean(-1, keepdim=True).expand_as(groups).flatten(2)

    last = x.movedim(1, -1).contiguous()
    rows = last.flatten(1, -2)  # [batch, pixels, channels]
    mean = mean_of_groups(rows)
    out = (rows - mean).square_()
    scale = (mean_of_groups(out) + norm.eps).rsqrt() * norm.weight
    return torch.addcmul(norm.bias - mean * scale, rows, scale, out=out).view_as(last).movedim(-1, 1)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    """These have their channels first in the shape, and no bias."""
    return F.normalize(x, dim=1).mul_(norm.scale * norm.gamma)


def _causal_convolution(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """Frames before the first are zeros, so a lone image needs only the last third of the kernel."""
    x, (taps, height, width) = x.contiguous(memory_format=torch.channels_last_3d), conv.kernel_size
    padding = height // 2, width // 2
    if cache_x is None and x.shape[2] == 1:
        return F.conv2d(x[:, :, 0], conv.weight[:, :, -1], conv.bias, padding=padding)[:, :, None]
    if taps > 1:
        past = x[:, :, :0] if cache_x is None else cache_x.to(x.device)
        past = F.pad(past, (0, 0, 0, 0, taps - 1 - past.shape[2], 0))
        x = torch.cat([past.contiguous(memory_format=torch.channels_last_3d), x], dim=2)
    return F.conv3d(x, conv.weight, conv.bias, padding=(0, *padding))


def _upsample(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Doubling the pixels and convolving by 3 x 3 is a transposed convolution by 4 x 4, with 4/9 of the products."""
    *_, conv = module.children()
    # It may have an adapter, a hook, or circular padding for a seamless image.
    if args or kwargs or not is_plain(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return type(module).forward(module, x, *args, **kwargs)
    kernel = F.avg_pool2d(F.pad(conv.weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1).flip(2, 3)
    x = x.contiguous(memory_format=torch.channels_last)
    return F.conv_transpose2d(x, kernel.transpose(0, 1), conv.bias, stride=2, padding=1)


# By the module's class, less its family's name.
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "GroupNorm": _group_norm,
    "RMS_norm": _rms_norm,
    "CausalConv3d": _causal_convolution,
    "Upsample2D": _upsample,
}
