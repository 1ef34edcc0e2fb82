"""A VAE from one file, as diffusers' own dense model. Its configuration comes from its shapes, or from `base`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from mllama_gguf.diffusion.key_converters import Tensors, namings, unfolded
from mllama_gguf.loaders import StoredTensor
from mllama_gguf.loaders.files import GGUFFile
from mllama_gguf.packing.attention import use_attention
from mllama_gguf.packing.state_dict import key_errors

# The mean and the deviation of each latent channel of Wan 2.2's VAE. No file holds them.
# fmt: off
_WAN_2_2_LATENTS = {
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
# fmt: on
_FLUX_LATENTS = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_MAX_LEVELS = 16
# Classes with the same tensors as one that diffusers has a converter for.
_CONVERTER = {"AutoencoderKLFlux2": "AutoencoderKL", "AutoencoderKLQwenImage": "AutoencoderKLWan"}
# What those converters do not know: Flux 2's two outer convolutions, and Wan 2.2's nested blocks.
_RENAMES = {
    r"^(?:encoder|decoder)\.((?:post_)?quant_conv\.)": r"\1",
    r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.": r".\1_blocks.\2.\1sampler.\3.",
    r"\.(down|up)samples\.(\d+)\.\1samples\.(\d+)\.": r".\1_blocks.\2.resnets.\3.",
    **{
        rf"(\.resnets\.\d+)\.{theirs}\.": rf"\1.{ours}."
        for theirs, ours in zip(
            ("residual.0", "residual.2", "residual.3", "residual.6", "shortcut"),
            ("norm1", "conv1", "norm2", "conv2", "conv_shortcut"),
            strict=True,
        )
    },
}


def load_vae(file: GGUFFile, class_name: str, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """On the CPU. `config` may be empty for the VAEs of Z-Image, Flux 2, Qwen-Image and Wan."""
    model, tensors = checked_vae(file, class_name, config)
    state = {}
    for name, empty in model.state_dict().items():
        # A copy, since a float32 tensor would stay on the file's map.
        values = tensors[name].floats().reshape(empty.shape)
        state[name] = values.to(dtype if empty.is_floating_point() else empty.dtype, copy=True)
    model.load_state_dict(state, assign=True)
    return model.eval().requires_grad_(False)


def checked_vae(file: GGUFFile, class_name: str, config: Mapping[str, Any]) -> tuple[Any, Tensors]:
    """An empty model, and the file's tensors under its names."""
    if not hasattr(diffusers, class_name):
        raise file.metadata.error(f"the pipeline's VAE is a {class_name:.80}, which diffusers does not have")
    tensors, readings = {_renamed(name): tensor for name, tensor in file.tensors.items()}, []
    levels = _ldm_levels(_count(tensors, "encoder.down"))
    for named in namings(_CONVERTER.get(class_name, class_name), tensors, config or levels):
        if isinstance(named, Exception):
            continue
        try:
            with init_empty_weights(include_buffers=False):
                model = getattr(diffusers, class_name).from_config(config or _CONFIGS[class_name](named))
        except (LookupError, ValueError, ArithmeticError) as error:
            cause = f"it lacks the tensor {error.args[0]}" if isinstance(error, KeyError) else str(error)[:200]
            readings.append((len(tensors), cause))
            continue
        wanted = model.state_dict()
        named = unfolded(named, wanted) | {name: _zero() for name in wanted if name.endswith("num_batches_tracked")}
        if not (faults := list(key_errors(model, named))):
            return model, named
        readings.append((len(faults), "the tensor {} {}".format(*faults[0])))
    raise file.metadata.error(f"this is not the {class_name} that the pipeline needs: {min(readings)[1]}")


def widen_attention(vae: torch.nn.Module) -> None:
    """On an old GPU. Each latent pixel attends to all, so an image of 1024 x 1024 has a gigabyte of scores."""
    for module in vae.modules():
        if type(module).__name__.endswith(("Attention", "AttentionBlock")):
            use_attention(module, "torch", "full")


def latent_channels(config: Mapping[str, Any]) -> int | None:
    return config.get("z_dim") or config.get("latent_channels")


def vae_fault(model: Any, class_name: str, channels: int | None) -> str | None:
    """Why it cannot stand for such a VAE. A class that is unknown here, such as a tiny one, may well do."""
    if channels and (own := latent_channels(getattr(model, "config", {}))) not in (None, channels):
        return f"has {own} latent channels, and the pipeline needs {channels}"
    names = type(model).__name__, class_name
    if set(names) <= _CONFIGS.keys() and len({_CONVERTER.get(name, name) for name in names}) > 1:
        return "is an {}, and the pipeline needs an {}".format(*names)
    return None


def _zero() -> StoredTensor:
    return StoredTensor.computed(lambda: torch.zeros(1, dtype=torch.float32), (1,))


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _count(tensors: Tensors, blocks: str) -> int:
    return sum(any(name.startswith(f"{blocks}.{index}.") for name in tensors) for index in range(_MAX_LEVELS))


def _channels(tensors: Tensors, convolution: str) -> int:
    """By its bias, since a converter may have folded its weight's first two dimensions."""
    return tensors[f"{convolution}.bias"].shape[-1]


def _widths(tensors: Tensors, blocks: str) -> list[int]:
    return [_channels(tensors, f"{blocks}.{at}.resnets.0.conv2") for at in range(max(_count(tensors, blocks), 1))]


def _ldm_levels(count: int) -> dict[str, Any]:
    return {
        "down_block_types": ["DownEncoderBlock2D"] * count,
        "up_block_types": ["UpDecoderBlock2D"] * count,
    }


def _ldm(tensors: Tensors) -> dict[str, Any]:
    widths = _widths(tensors, "encoder.down_blocks")
    return _ldm_levels(len(widths)) | {
        "block_out_channels": widths,
        "layers_per_block": _count(tensors, "encoder.down_blocks.0.resnets"),
        "latent_channels": _channels(tensors, "encoder.conv_out") // 2,
        "use_quant_conv": "quant_conv.bias" in tensors,
        "use_post_quant_conv": "post_quant_conv.bias" in tensors,
        "sample_size": 1024,
    }


def _flux_2(tensors: Tensors) -> dict[str, Any]:
    config, widths = _ldm(tensors), _widths(tensors, "decoder.up_blocks")[::-1]
    return config | ({} if widths == config["block_out_channels"] else {"decoder_block_out_channels": widths})


def _qwen_image(tensors: Tensors) -> dict[str, Any]:
    """Wan 2.1's network and its latents' statistics, which are the classes' defaults."""
    widths, channels = _widths(tensors, "decoder.up_blocks")[::-1], _channels(tensors, "post_quant_conv")
    if channels != (48 if _is_wan_2_2(tensors) else 16):
        raise ValueError(f"no published one has {channels} latent channels, whose statistics only base= could give")
    in_time = [f"decoder.up_blocks.{at}.upsampler" for at in reversed(range(len(widths) - 1))]
    return {
        "base_dim": _channels(tensors, "encoder.conv_in"),
        "z_dim": channels,
        "dim_mult": [width // widths[0] for width in widths],
        "num_res_blocks": _count(tensors, "decoder.up_blocks.0.resnets") - 1,
        "temperal_downsample": [any(n.startswith(at) and "time_conv" in n for n in tensors) for at in in_time],
    }


def _is_wan_2_2(tensors: Tensors) -> bool:
    return bool(_count(tensors, "encoder.down_blocks.0.resnets"))


def _wan(tensors: Tensors) -> dict[str, Any]:
    config, patch = _qwen_image(tensors), 2 if _is_wan_2_2(tensors) else 1
    halvings = config["temperal_downsample"]
    config |= {"scale_factor_temporal": 2 ** sum(halvings), "scale_factor_spatial": patch * 2 ** len(halvings)}
    if patch == 1:
        return config
    own = {"is_residual": True, "patch_size": patch, "in_channels": 3 * patch**2, "out_channels": 3 * patch**2}
    return config | own | _WAN_2_2_LATENTS | {"decoder_base_dim": _widths(tensors, "decoder.up_blocks")[-1]}


_CONFIGS: dict[str, Callable[[Tensors], dict[str, Any]]] = {
    "AutoencoderKL": lambda tensors: _ldm(tensors) | _FLUX_LATENTS,
    "AutoencoderKLFlux2": _flux_2,
    "AutoencoderKLQwenImage": _qwen_image,
    "AutoencoderKLWan": _wan,
}
