"""Small pipelines that need no base: the loose files that people hold, and their dense twins."""

import json
from dataclasses import dataclass
from pathlib import Path

import diffusers
import gguf
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from diffusers.pipelines.wan import pipeline_wan_i2v
from gguf import GGMLQuantizationType as Q
from safetensors.torch import save_file

from mllama_gguf import load_pipeline, load_text_encoder
from support import llama, noise, vaes, vision_models
from support.encoders import write_decoder, write_t5
from support.families import FAMILIES
from support.files import rewrite, write
from support.transformer_files import write_model

Z_IMAGE, FLUX_2, QWEN, WAN = (
    "ZImageTransformer2DModel",
    "Flux2Transformer2DModel",
    "QwenImageTransformer2DModel",
    "WanTransformer3DModel",
)
# The published latent channels, and the width of the small encoders.
SETTINGS = {
    Z_IMAGE: {"in_channels": 16, "axes_lens": [128, 32, 32]},
    FLUX_2: {"in_channels": 128, "joint_attention_dim": 192, "guidance_embeds": False},
    QWEN: {"in_channels": 64, "out_channels": 16, "joint_attention_dim": 64},
    WAN: {"in_channels": 16, "out_channels": 16, "text_dim": 64},
}
QWEN_SHIFTS = {"base_image_seq_len": 256, "base_shift": 0.5, "max_image_seq_len": 8192, "max_shift": 0.9}
QWEN_SHIFTS |= {"shift": 1.0, "shift_terminal": 0.02, "use_dynamic_shifting": True}
PROMPT = "a cat on the mat"
IMAGE = {"height": 32, "width": 48}
VIDEO = {"height": 32, "width": 64, "num_frames": 5, "max_sequence_length": 16, "num_inference_steps": 4}


def euler(**settings):
    return lambda: diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def unipc(shift):
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    return lambda: diffusers.UniPCMultistepScheduler(**flow)


@dataclass
class Case:
    """`arguments` and the scheduler are as in the model's repository. `other` is a class for `from_pipe`."""

    pipeline: str
    other: str
    file: str
    transformer: str
    encoder: str
    vae: str
    scheduler: object
    call: dict
    settings: tuple = ()
    arguments: tuple = ()
    is_default: bool = True


_KLEIN = IMAGE | {"text_encoder_out_layers": (0, 1, 2), "max_sequence_length": 48}
_GUIDED = IMAGE | {"negative_prompt": "mat"}
_EDIT = _GUIDED | {"image": noise((64, 64))}
_FROM_IMAGE = VIDEO | {"image": noise((64, 32))}
_WIDE = {"in_channels": 48, "out_channels": 48}
# fmt: off
CASES = {
    "z-image": Case(
        "ZImagePipeline", "ZImageImg2ImgPipeline", "z_image_turbo-Q8_0", Z_IMAGE, "qwen3", "flux", euler(shift=3.0),
        IMAGE | {"max_sequence_length": 64},
    ),
    "klein": Case(
        "Flux2KleinPipeline", "Flux2KleinInpaintPipeline", "flux-2-klein-4b-Q8_0", FLUX_2, "qwen3", "flux2",
        euler(shift=3.0, use_dynamic_shifting=True), _KLEIN | {"image": noise((64, 64))}, (), {"is_distilled": True},
    ),
    "qwen": Case(
        "QwenImagePipeline", "QwenImageImg2ImgPipeline", "qwen-image-Q8_0", QWEN, "qwen2vl", "qwen",
        euler(**QWEN_SHIFTS), _GUIDED,
    ),
    "qwen-edit": Case(
        "QwenImageEditPlusPipeline", "QwenImagePipeline", "qwen-image-edit-2509-Q8_0", QWEN, "qwen2vl", "qwen",
        euler(**QWEN_SHIFTS), _EDIT, is_default=False,
    ),
    "wan2.1": Case("WanPipeline", "WanVideoToVideoPipeline", "wan2.1-t2v-Q8_0", WAN, "umt5", "wan2.1", unipc(3), VIDEO),
    "wan2.2": Case(
        "WanPipeline", "WanImageToVideoPipeline", "Wan2.2-T2V-A14B-HighNoise-Q8_0", WAN, "umt5", "wan2.1", unipc(3),
        VIDEO, (), {"boundary_ratio": 0.875},
    ),
    "wan2.2-i2v": Case(
        "WanImageToVideoPipeline", "WanPipeline", "wan2.2_i2v_high_noise_14B_Q8_0", WAN, "umt5", "wan2.1", unipc(3),
        _FROM_IMAGE, {"in_channels": 36}, {"boundary_ratio": 0.9},
    ),
    "wan2.2-5b": Case(
        "WanImageToVideoPipeline", "WanPipeline", "Wan2.2-TI2V-5B-Q8_0", WAN, "umt5", "wan2.2", unipc(5),
        _FROM_IMAGE, _WIDE, {"expand_timesteps": True}, is_default=False,
    ),
}
# fmt: on


def _rounded(weight):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), Q.Q8_0), Q.Q8_0))


def _is_packed(name, weight):
    return name.endswith("weight") and weight.ndim == 2 and weight.shape[1] % 32 == 0


@torch.no_grad()
def dense_transformer(name, seed=0, **settings):
    """With weights that Q8_0 and BF16 hold exactly."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = getattr(diffusers, name)(**FAMILIES[name].config | SETTINGS[name] | settings)
        for key, weight in model.state_dict().items():
            weight.normal_(0, 0.5) if key.endswith("pad_token") else weight.add_(torch.randn_like(weight) * 0.02)
            weight.copy_(_rounded(weight) if _is_packed(key, weight) else weight.bfloat16())
    return model.eval().requires_grad_(False)


def original(model):
    return (FAMILIES[type(model).__name__].original or dict)(model.state_dict())


def prefixed(prefix, state):
    return {prefix + name: weight for name, weight in state.items()}


def write_as_sd_cpp(path, state):
    """It has no keys of a model's, and makes one of the first two of five dimensions."""
    stored = {}
    for name, weight in state.items():
        values = (weight.flatten(0, 1) if weight.ndim == 5 else torch.atleast_1d(weight)).float().numpy()
        is_packed = "diffusion_model." in name and _is_packed(name, weight)
        stored[name] = (gguf.quantize(values, Q.Q8_0), Q.Q8_0) if is_packed else values
    return write(path, {"general.architecture": "unknown"}, stored)


def _encoder(family, folder):
    """Its file, and its dense twin's components."""
    if family == "qwen2vl":
        tokenizer, model = vision_models.qwen_tokenizer(), vision_models.oracle(family)
        processor = vision_models.processor(family, tokenizer, model.config.vision_config)
        return vision_models.files(family)[0], {"text_encoder": model, "tokenizer": tokenizer, "processor": processor}
    if family == "umt5":
        model = write_t5(path := folder / "umt5.gguf", umt5=True)
    else:
        model = write_decoder(folder / "plain.gguf", family)
        path = rewrite(folder / "plain.gguf", folder / "qwen3.gguf", {"tokenizer.chat_template": llama.TEMPLATE})
    return path, {"text_encoder": model, "tokenizer": load_text_encoder(path)[1]}


@dataclass
class Loose:
    case: Case
    source: Path
    keywords: dict  # For `load_pipeline`.
    twin: diffusers.DiffusionPipeline

    def load(self, source=None, *, without=(), **more):
        keywords = {name: value for name, value in self.keywords.items() if name not in without}
        return load_pipeline(source or self.source, **{"kernels": "torch"} | keywords | more)

    def draw(self, pipe, prompt=PROMPT):
        return draw(pipe, self.case.call, prompt)


def draw(pipe, call, prompt=PROMPT):
    pipe.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 2, "output_type": "pt", "return_dict": False} | call
    return pipe(prompt=prompt, generator=torch.Generator().manual_seed(0), **options)[0]


def make(name, folder):
    """The transformers are as ComfyUI-GGUF writes them, and the encoder as llama.cpp does."""
    case, arguments = CASES[name], dict(CASES[name].arguments)
    parts = {"transformer": dense_transformer(case.transformer, **dict(case.settings)), "vae": vaes.dense(case.vae)}
    source = write_model(folder / f"{case.file}.gguf", original(parts["transformer"]), comfy=case.transformer != QWEN)
    save_file(vaes.original(parts["vae"]), folder / "vae.safetensors")
    encoder, more = _encoder(case.encoder, folder)
    config = json.loads(parts["transformer"].to_json_string())
    keywords = {"text_encoder": encoder, "vae": folder / "vae.safetensors", "config": config}
    if "boundary_ratio" in arguments:
        parts["transformer_2"] = dense_transformer(case.transformer, 1, **dict(case.settings))
        keywords["transformer_2"] = write_model(folder / "low_noise.gguf", original(parts["transformer_2"]))
    kind = getattr(diffusers, case.pipeline)
    parts |= {name: part for name, part in more.items() if name in kind._get_signature_keys(kind)[0]}
    keywords |= {} if case.is_default else {"pipeline": kind}
    return Loose(case, source, keywords, kind(scheduler=case.scheduler(), **parts, **arguments))


def fit_pipelines(set_attribute):
    """Qwen's editing would enlarge every image to a million pixels, and Wan's animating would need ftfy."""
    set_attribute(pipeline_wan_i2v, "basic_clean", str.strip)
    set_attribute(pipeline_qwenimage_edit_plus, "CONDITION_IMAGE_SIZE", 64 * 64)
    set_attribute(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 32 * 32)
