"""What the published repositories say of the pipelines that `load_pipeline` builds with no `base`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from mllama_gguf.diffusion.encoders import EncoderSpec

Given = Mapping[str, Any]

_QWEN_3 = "a GGUF file of Qwen3-{0}, as in unsloth/Qwen3-{0}-GGUF"
_WAN_2_1_VAE = "Comfy-Org/Wan_2.1_ComfyUI_repackaged/split_files/vae/wan_2.1_vae.safetensors"
_WAN_2_2_VAE = "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/split_files/vae/wan2.2_vae.safetensors"
# Only its name tells an undistilled model from its twin. Z-Image's has nothing but a quantization after it.
_UNDISTILLED = re.compile(r"(?i)(?:(?<![a-z])|image)base(?![a-z])|z[-_]?image[-_.](?:ud-)?(?:i?q\d|b?fp?\d\d)")


@dataclass(frozen=True)
class Recipe:
    pipeline: str
    repository: str  # In diffusers' layout.
    settings: Mapping[str, Any]  # The scheduler, and the pipeline's arguments that are no components.
    encoder_family: str
    encoder_width: int
    vae: str
    latent_channels: int
    files: Mapping[str, str]  # For each part that must be given, where people get it.

    @property
    def sources(self) -> dict[str, str]:
        """With the parts that most encoders' files bring."""
        return {
            "tokenizer": f"it comes with an encoder's file that has a vocabulary, and is in {self.repository}",
            "processor": "it comes with an encoder's file whose mmproj is beside it, or is named by projector=",
            **self.files,
        }

    @property
    def encoder(self) -> EncoderSpec:
        return EncoderSpec(self.encoder_family, self.encoder_width, advice=f"Use {self.files['text_encoder']}.")


def expert_of(file_name: str) -> str | None:
    """Which of Wan 2.2's two it names: "high" or "low"."""
    match = re.search(r"(high|low)[\W_]?noise", file_name.lower())
    return match[1] if match else None


def _z_image(config: Any, file_name: str, given: Given) -> Recipe:
    is_base = bool(_UNDISTILLED.search(file_name))
    return Recipe(
        "ZImagePipeline",
        "Tongyi-MAI/Z-Image" + "-Turbo" * (not is_base),
        {"scheduler": FlowMatchEulerDiscreteScheduler(shift=6.0 if is_base else 3.0)},
        "qwen3",
        config.cap_feat_dim,
        "AutoencoderKL",
        config.in_channels,
        {"text_encoder": _QWEN_3.format("4B"), "vae": "Comfy-Org/z_image_turbo/split_files/vae/ae.safetensors"},
    )


def _flux_2_klein(config: Any, file_name: str, given: Given) -> Recipe | None:
    if config.guidance_embeds:  # Flux 2 dev.
        return None
    is_base, size = bool(_UNDISTILLED.search(file_name)), "9B" if config.num_attention_heads > 24 else "4B"
    vae = "Comfy-Org/flux2-dev/split_files/vae/flux2-vae.safetensors"
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return Recipe(
        "Flux2KleinPipeline",
        f"black-forest-labs/FLUX.2-klein-{'base-' * is_base}{size}",
        {"scheduler": scheduler, "is_distilled": not is_base},
        "qwen3",
        config.joint_attention_dim // 3,  # It reads three layers' states side by side.
        "AutoencoderKLFlux2",
        config.in_channels // 4,
        {"text_encoder": _QWEN_3.format("8B" if size == "9B" else "4B"), "vae": vae},
    )


def _qwen_image(config: Any, file_name: str, given: Given) -> Recipe | None:
    if config.get("use_layer3d_rope"):  # Qwen-Image-Layered, which has a VAE and a scheduler of its own.
        return None
    files = {
        "text_encoder": "a GGUF file of Qwen2.5-VL-7B, as in unsloth/Qwen2.5-VL-7B-Instruct-GGUF",
        "vae": "Comfy-Org/Qwen-Image_ComfyUI/split_files/vae/qwen_image_vae.safetensors",
    }
    shifts = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return Recipe(
        "QwenImagePipeline",
        "Qwen/Qwen-Image",
        {"scheduler": FlowMatchEulerDiscreteScheduler(**shifts)},
        "qwen2",
        config.joint_attention_dim,
        "AutoencoderKLQwenImage",
        config.in_channels // 4,
        files,
    )


def _wan(config: Any, file_name: str, given: Given) -> Recipe:
    is_5b, animates = config.out_channels == 48, config.in_channels > config.out_channels
    files = {
        "text_encoder": "a GGUF file of UMT5-XXL, as in city96/umt5-xxl-encoder-gguf",
        "vae": _WAN_2_2_VAE if is_5b else _WAN_2_1_VAE,
    }
    settings: dict[str, Any] = {}
    if is_5b:
        model, shift, settings["expand_timesteps"] = "Wan2.2-TI2V-5B", 5.0, True
    elif expert_of(file_name) or given.get("transformer_2") or (animates and not config.image_dim):
        model, shift = f"Wan2.2-{'I2V' if animates else 'T2V'}-A14B", 3.0
        settings["boundary_ratio"] = 0.9 if animates else 0.875
        files["transformer_2"] = "the low-noise expert's GGUF file, with the high-noise one's as source"
    elif animates:
        model, shift = ("Wan2.1-I2V-14B-720P", 5.0) if "720p" in file_name.lower() else ("Wan2.1-I2V-14B-480P", 3.0)
        if config.pos_embed_seq_len:  # From a first and a last frame.
            model, shift = "Wan2.1-FLF2V-14B-720P", 16.0
        files |= dict.fromkeys(["image_encoder", "image_processor"], f"Wan-AI/{model}-Diffusers")
    else:
        model, shift = f"Wan2.1-T2V-{'14B' if config.num_attention_heads > 12 else '1.3B'}", 3.0
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
    return Recipe(
        "WanImageToVideoPipeline" if animates else "WanPipeline",
        f"Wan-AI/{model}-Diffusers",
        settings | {"scheduler": scheduler},
        "umt5",
        config.text_dim,
        "AutoencoderKLWan",
        config.out_channels,
        files,
    )


# By the transformer's class. Each takes its configuration, its file's name and the components that were given.
RECIPES: dict[str, Callable[[Any, str, Given], Recipe | None]] = {
    "ZImageTransformer2DModel": _z_image,
    "Flux2Transformer2DModel": _flux_2_klein,
    "QwenImageTransformer2DModel": _qwen_image,
    "WanTransformer3DModel": _wan,
}
