"""What the published repositories say of the pipelines that `load_pipeline` builds with no `base`."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

_QWEN_3 = "a GGUF file of Qwen3-{0}, as in unsloth/Qwen3-{0}-GGUF"


@dataclass(frozen=True)
class Recipe:
    pipeline: str
    repository: str  # In diffusers' layout.
    scheduler: Any
    encoder: str  # Its `model_type`.
    encoder_width: int
    vae: str
    latent_channels: int
    sources: Mapping[str, str]  # For each part that must be given, where people get it.
    options: Mapping[str, Any] = field(default_factory=dict)  # Of the pipeline's own.

    def check(self, parts: Mapping[str, Any]) -> None:
        """Another model's encoder may have the same width, and would then draw nonsense."""
        if config := getattr(parts.get("text_encoder"), "config", None):
            text = config.get_text_config()
            if not config.model_type.startswith(self.encoder) or text.hidden_size != self.encoder_width:
                raise ValueError(
                    f"text_encoder is a {config.model_type} of width {text.hidden_size}, and this transformer needs a "
                    f"{self.encoder} of width {self.encoder_width}: {self.sources['text_encoder']}."
                )
        config = getattr(parts.get("vae"), "config", {})
        if (channels := config.get("z_dim") or config.get("latent_channels")) not in (None, self.latent_channels):
            raise ValueError(
                f"vae has {channels} latent channels, and this transformer needs {self.latent_channels}: "
                f"{self.sources['vae']}."
            )


def _is_undistilled(file_name: str) -> bool:
    """Only its name tells such a model from its distilled twin."""
    return "base" in re.split(r"[\W_]", file_name.lower())


def _z_image(config: Any, file_name: str, given: Container[str]) -> Recipe:
    is_base = _is_undistilled(file_name)
    return Recipe(
        "ZImagePipeline",
        "Tongyi-MAI/Z-Image" + "-Turbo" * (not is_base),
        FlowMatchEulerDiscreteScheduler(shift=6.0 if is_base else 3.0),
        "qwen3",
        config.cap_feat_dim,
        "AutoencoderKL",
        config.in_channels,
        {"text_encoder": _QWEN_3.format("4B"), "vae": "Comfy-Org/z_image_turbo/split_files/vae/ae.safetensors"},
    )


def _flux_2_klein(config: Any, file_name: str, given: Container[str]) -> Recipe | None:
    if config.guidance_embeds:  # Flux 2 dev.
        return None
    is_base, is_9b = _is_undistilled(file_name), config.num_attention_heads > 24
    vae = "Comfy-Org/flux2-dev/split_files/vae/flux2-vae.safetensors"
    return Recipe(
        "Flux2KleinPipeline",
        f"black-forest-labs/FLUX.2-klein-{'base-' * is_base}{'9B' if is_9b else '4B'}",
        FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        "qwen3",
        config.joint_attention_dim // 3,  # It reads three layers' states side by side.
        "AutoencoderKLFlux2",
        config.in_channels // 4,
        {"text_encoder": _QWEN_3.format("8B" if is_9b else "4B"), "vae": vae},
        {"is_distilled": not is_base},
    )


def _qwen_image(config: Any, file_name: str, given: Container[str]) -> Recipe:
    sources = {
        "text_encoder": "a GGUF file of Qwen2.5-VL-7B, as in unsloth/Qwen2.5-VL-7B-Instruct-GGUF",
        "vae": "Comfy-Org/Qwen-Image_ComfyUI/split_files/vae/qwen_image_vae.safetensors",
    }
    shifts = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return Recipe(
        "QwenImagePipeline",
        "Qwen/Qwen-Image",
        FlowMatchEulerDiscreteScheduler(**shifts),
        "qwen2_5_vl",
        config.joint_attention_dim,
        "AutoencoderKLQwenImage",
        config.in_channels // 4,
        sources,
    )


def _wan(config: Any, file_name: str, given: Container[str]) -> Recipe:
    is_5b, animates = config.out_channels == 48, config.in_channels > config.out_channels
    task, options = "I2V" if animates else "T2V", dict[str, Any]()
    sources = {
        "text_encoder": "a GGUF file of UMT5-XXL, as in city96/umt5-xxl-encoder-gguf",
        "vae": "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/split_files/vae/"
        + ("wan2.2_vae.safetensors" if is_5b else "wan_2.1_vae.safetensors"),
    }
    expert = re.search(r"(high|low)[\W_]?noise", file_name.lower())
    if is_5b:
        model, options = "Wan2.2-TI2V-5B", {"expand_timesteps": True}
    elif expert or "transformer_2" in given or (animates and not config.image_dim):
        if expert and expert[1] == "low" and "transformer_2" in given:
            raise ValueError(f"{file_name} is the low-noise expert. Give it as transformer_2, and the other as source.")
        model, options = f"Wan2.2-{task}-A14B", {"boundary_ratio": 0.9 if animates else 0.875}
        sources["transformer_2"] = "the low-noise expert's GGUF file, with the high-noise one's as source"
    elif animates:
        model = "Wan2.1-I2V-14B-480P"
        sources |= dict.fromkeys(["image_encoder", "image_processor"], f"Wan-AI/{model}-Diffusers")
    else:
        model = f"Wan2.1-T2V-{'14B' if config.num_attention_heads > 12 else '1.3B'}"
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    return Recipe(
        "WanImageToVideoPipeline" if animates else "WanPipeline",
        f"Wan-AI/{model}-Diffusers",
        UniPCMultistepScheduler(**flow, flow_shift=5.0 if is_5b or (animates and "720p" in file_name.lower()) else 3.0),
        "umt5",
        config.text_dim,
        "AutoencoderKLWan",
        config.out_channels,
        sources,
        options,
    )


# By the transformer's class. Each takes its configuration, its file's name and the names of the parts that were given.
RECIPES: dict[str, Callable[[Any, str, Container[str]], Recipe | None]] = {
    "ZImageTransformer2DModel": _z_image,
    "Flux2Transformer2DModel": _flux_2_klein,
    "QwenImageTransformer2DModel": _qwen_image,
    "WanTransformer3DModel": _wan,
}
