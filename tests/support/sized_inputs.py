"""Inputs of any size for each family's small model, as its pipeline would give them, and the ways to compile one."""

from typing import NamedTuple

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from support.families import FAMILIES
from support.families.family import grid

FORMS = {
    "whole": lambda model, **options: torch.compile(model, **options),
    "in place": lambda model, **options: model.compile(**options) or model,
    "blocks": lambda model, **options: model.compile_repeated_blocks(**options) or model,
}


class Size(NamedTuple):
    """Frames, rows and columns count patches."""

    batch: int
    frames: int
    rows: int
    columns: int
    tokens: int

    @property
    def area(self):
        return self.rows * self.columns

    @property
    def image(self):
        return 2 * self.rows, 2 * self.columns

    @property
    def video(self):
        return self.frames, *self.image

    @property
    def lengths(self):
        """Of the prompts, of which only the first fills its row."""
        return torch.arange(self.tokens, 0, -1)[: self.batch]


def _batched(size, example):
    """The example's tensors that have a batch, with the size's."""
    found = {name: each for name, each in example.items() if torch.is_tensor(each) and len(each) <= 2}
    return example | {name: each[:1].repeat_interleave(size.batch, 0) for name, each in found.items()}


def _with_text(size, example):
    inputs = _batched(size, example)
    for name, each in example.items():
        if name.endswith(("encoder_hidden_states", "_t5", "text_bth")) and torch.is_tensor(each):
            inputs[name] = torch.randn(size.batch, size.tokens, *each.shape[2:])
        elif name.endswith(("attention_mask", "states_mask")):
            inputs[name] = (torch.arange(size.tokens) < size.lengths[:, None]).to(each.dtype)
    return inputs


def _latents(size, example):
    """Of an image, of a video, or already cut into a sequence."""
    inputs = {}
    for name in {"hidden_states", "sample", "control_hidden_states"} & example.keys():
        _, channels, *rest = example[name].shape
        shape = {1: (size.area, *rest), 2: (channels, *size.image), 3: (channels, *size.video)}[len(rest)]
        inputs[name] = torch.randn(size.batch, *shape)
    return inputs


def _flux(size, axes):
    return {"img_ids": grid(1, size.rows, size.columns, 1)[:, :axes].clone(), "txt_ids": torch.zeros(size.tokens, axes)}


def _qwen(size):
    return {"img_shapes": [[(1, size.rows, size.columns)]] * size.batch}


def _qwen21(size):
    slots = torch.arange(size.tokens + size.area) >= size.tokens
    return {
        "hidden_states": torch.randn(size.batch, 4 * size.area, 32),
        "img_shapes": [[(1, *size.image)]] * size.batch,
        "img_mask": slots.repeat(size.batch, 1),
    }


def _z_image(size):
    return {
        "x": list(torch.randn(size.batch, 8, 1, *size.image)),
        "cap_feats": [torch.randn(length, 64) for length in size.lengths.tolist()],
    }


def _ideogram(size):
    places = torch.cat([grid(size.tokens, 1, 1), grid(1, size.rows, size.columns) + size.tokens]).long()
    return {
        "hidden_states": torch.randn(size.batch, len(places), 32),
        "position_ids": places.repeat(size.batch, 1, 1),
        "indicator": torch.tensor([[3] * size.tokens + [2] * size.area] * size.batch),
    }


def _animate(size):
    return {
        "hidden_states": torch.randn(size.batch, 20, size.frames + 1, *size.image),
        "pose_hidden_states": torch.randn(size.batch, 8, *size.video),
        "face_pixel_values": torch.randn(size.batch, 3, 4 * size.frames - 3, 8, 8),
    }


def _animate2(size):
    return {
        "hidden_states": list(torch.randn(size.batch, 8, *size.video)),
        "condition_latents": list(torch.randn(size.batch, 12, *size.video)),
        "encoder_hidden_states": [torch.randn(min(length, 8), 96) for length in size.lengths.tolist()],
        "kv_cache": WanAnimate2KVCache(1),
        "seq_len": size.frames * size.area,
        "offset_grid_sizes": torch.tensor([[size.frames, size.rows, size.columns]] * size.batch),
    }


def _ltx(size):
    sizes = {"num_frames": size.frames, "height": size.rows, "width": size.columns}
    return sizes | {"hidden_states": torch.randn(size.batch, size.frames * size.area, 32)}


def _ltx2(size):
    frames = 3 * size.frames
    return _ltx(size) | {"audio_hidden_states": torch.randn(size.batch, frames, 32), "audio_num_frames": frames}


def _minimax(size):
    tags = torch.tensor([1] * size.tokens + [0] * size.frames * size.area + [2] * 3 * size.frames)
    video, text, audio = (torch.where(tags == tag)[0] for tag in range(3))
    return {
        "hidden_states": torch.randn(size.batch, len(video), 32),
        "audio_hidden_states": torch.randn(size.batch, len(audio), 32),
        "timestep": torch.tensor([0.4, 0.6]),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": grid(1, 1, len(tags)),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


_OTHERS = {
    "Flux": lambda size: _flux(size, 3),
    "Chroma": lambda size: _flux(size, 3),
    "Flux2": lambda size: _flux(size, 4),
    "Flux3": lambda size: _flux(size, 4),
    "HiDreamImage": lambda size: {"encoder_hidden_states_llama3": torch.randn(2, size.batch, size.tokens, 96)},
    "QwenImage": _qwen,
    "QwenImage21": _qwen21,
    "ZImage": _z_image,
    "Krea2": lambda size: {"position_ids": torch.cat([torch.zeros(size.tokens, 3), grid(1, size.rows, size.columns)])},
    "Ideogram46": _ideogram,
    "ErnieImage": lambda size: {"text_lens": size.lengths.clone()},
    "WanAnimate": _animate,
    "WanAnimate2": _animate2,
    "LTXVideo": _ltx,
    "LTX2Video": _ltx2,
    "MiniMaxH3": _minimax,
}
# The small models' tables of positions, made long enough for images of 16 by 16 patches and prompts of 100 tokens.
_ROOM = {
    "max_resolution": [32, 32],
    "pos_embed_max_size": 256,
    "axes_lens": [256, 32, 32],
    "max_size": [16, 32, 32],
}


def roomy_config(name):
    config = FAMILIES[name].config
    shallow = {"num_layers": 2} if name.startswith("Mochi") else {}  # Only its converter needs all 48.
    return config | {key: _ROOM[key] for key in _ROOM.keys() & config.keys()} | shallow


def sized_inputs(name, size):
    example, family = FAMILIES[name].inputs(), name.partition("Transformer")[0]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        inputs = _with_text(size, example) | ({} if family == "WanAnimate2" else _latents(size, example))
        if "added_cond_kwargs" in inputs:
            inputs["added_cond_kwargs"] = _batched(size, inputs["added_cond_kwargs"])
        return inputs | _OTHERS.get(family, lambda size: {})(size)
