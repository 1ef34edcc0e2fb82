"""MLlama as transformers' model, from any layout, computing what Meta's code does."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.mllama.modeling_mllama import MllamaVisionEncoder

from mllama_gguf.errors import GGUFError, warn_once
from mllama_gguf.loaders import ModelFile
from mllama_gguf.mllama import checkpoint as files
from mllama_gguf.mllama.config import TextConfig, VisionConfig
from mllama_gguf.mllama.convert.features import FEATURES_KEY
from mllama_gguf.mllama.hf_layers import order_key
from mllama_gguf.mllama.names import gguf_name
from mllama_gguf.mllama.training import recompute
from mllama_gguf.packing.save import Origin
from mllama_gguf.processing.tokenizer import IMAGE
from mllama_gguf.transformers import configs, transforms
from mllama_gguf.transformers.checkpoint import Checkpoint, Original, Settings

_POSITION_GATE, _TILE_GATE = "v.position_embd.gate", "v.tile_position_embd.gate"
_BELOW_ONE = 1 - 2**-24


@dataclass(frozen=True)
class MllamaCheckpoint(Checkpoint):
    canonical: files.Checkpoint = field(kw_only=True)  # As the pipeline reads the same files.

    def tensor_error(self, name: str, cause: str) -> GGUFError:
        return self.canonical.tensor_error(name, cause)

    def origin(self) -> Origin:
        return self.canonical.origin()


def read(text: ModelFile, original: Original) -> MllamaCheckpoint:
    found = files.read_checkpoint(text)
    if found.vision and None in (found.layout.interleaved_rows, found.layout.interleaved_vision_rows):
        warn_once(
            f"{text.metadata.path} does not record the order of the rows of q and k, so an adapter on those that was "
            "trained on another file may not fit it. Load the file that it was saved from."
        )
    return MllamaCheckpoint(text, found.vision, dict(found.tensors), original, found.why_no_images, canonical=found)


def stored_name(name: str) -> str:
    return gguf_name(name) or name


def text_config(checkpoint: Any) -> Settings:
    text, sizes = TextConfig.read(checkpoint.canonical), configs.decoder(checkpoint, eps=1e-5)
    return configs.without_head_size(checkpoint.keys, sizes) | {
        "vocab_size": text.vocab_size,
        "cross_attention_layers": list(text.cross_layers),
        "rope_parameters": configs.llama_rope(checkpoint, 500000.0),
        "tie_word_embeddings": False,
    }


def config(checkpoint: Any) -> Settings:
    vision: Any = VisionConfig.read(checkpoint.canonical)
    tower = {
        "hidden_size": vision.width,
        "intermediate_size": vision.ffn_width,
        "num_hidden_layers": vision.layers,
        "num_global_layers": vision.global_layers,
        "attention_heads": vision.heads,
        "norm_eps": vision.norm_eps,
        "image_size": vision.tile_size,
        "patch_size": vision.patch_size,
        "max_num_tiles": vision.max_tiles,
        "supported_aspect_ratios": list(map(list, vision.grids)),
        # Meta's code takes the input of each layer that a file lists, and transformers the output.
        "intermediate_layers_indices": [tap - 1 for tap in vision.taps],
        "vision_output_dim": vision.width * (1 + len(vision.taps)),
    }
    image_token = checkpoint.keys.get_list("tokenizer.ggml.tokens", str).index(IMAGE)
    parts = {"text_config": text_config(checkpoint), "vision_config": tower}
    return parts | {"image_token_index": image_token, FEATURES_KEY: "transformers"}


def interleaved(checkpoint: Any, name: str) -> int:
    """The tower's rows matter only to an adapter."""
    if not (key := order_key(name)):
        return transforms.interleaved_qk(checkpoint, name)
    if checkpoint.canonical.layout.row_keys().get(key) != "interleaved":
        return 0
    if not name.startswith("v."):
        return TextConfig.read(checkpoint.canonical).head_size
    vision: Any = VisionConfig.read(checkpoint.canonical)
    return vision.width // vision.heads


def untanh_gates(checkpoint: Checkpoint) -> None:
    """The canonical tensors hold factors. transformers applies tanh itself, and has one gate for two embeddings."""
    tensors = checkpoint.tensors
    gates = {name: tensor for name, tensor in tensors.items() if name.endswith("gate") and math.prod(tensor.shape) == 1}
    for name, gate in gates.items():
        if name.startswith("v.blk.") and float(gate.floats()) == 1:  # A saved pipeline gives ungated layers these.
            del tensors[name]
        elif name != _POSITION_GATE:
            if not abs(factor := float(gate.floats())) <= 1:
                raise checkpoint.tensor_error(name, f"is {factor:g}, which is no result of tanh")
            tensors[name] = gate.map(lambda factor: factor.clamp(-_BELOW_ONE, _BELOW_ONE).atanh())
    if checkpoint.projector and checkpoint.tensor(_POSITION_GATE) and gates.keys() >= {_POSITION_GATE, _TILE_GATE}:
        own, implied = float(tensors.pop(_POSITION_GATE).floats()), float(1 - tensors[_TILE_GATE].floats().tanh())
        if abs(own - implied) > 1e-6:  # As when the two were rounded to 16 bits.
            table = checkpoint.tensor("v.position_embd.weight")
            tensors["v.position_embd.weight"] = table.map(lambda rows: rows * (own / max(implied, 1 - _BELOW_ONE)))


def name_base_model(model: Any, _: Checkpoint) -> None:
    """`MllamaForCausalLM` names a child that it lacks, and so hides its decoder from transformers and TRL."""
    model.base_model_prefix = "model"


def fit_shapes(model: Any, checkpoint: Checkpoint) -> None:
    """transformers gives the embedding just 8 rows more than the output, and has the patches' matrix in four axes."""
    rows, width = checkpoint.tensor("token_embd.weight").shape[0], model.config.get_text_config().hidden_size
    model.get_decoder().embed_tokens = nn.Embedding(rows, width, device="meta")
    if checkpoint.projector:
        patches, shape = checkpoint.tensor("v.patch_embd.weight"), model.model.vision_model.patch_embedding.weight.shape
        if patches.shape == (shape[0], shape[1:].numel()):
            checkpoint.tensors["v.patch_embd.weight"] = replace(patches, shape=tuple(shape))


def follow_meta(model: Any) -> None:
    decoder, tower = model.get_decoder(), model.model.vision_model
    for index in decoder.cross_attention_layers:
        decoder.layers[index].register_forward_hook(_pass_unseeing_tokens, with_kwargs=True)
    tower.layernorm_pre.eps = tower.layernorm_post.eps = tower.config.norm_eps
    for encoder, taps in (tower.transformer, tower.intermediate_layers_indices), (tower.global_transformer, []):
        encoder.__class__, encoder.taps = VisionEncoder, taps
    # Gradient checkpointing would ask for the patches' gradients, and so run a frozen tower backward.
    tower.get_input_embeddings = _nothing
    model.model.register_forward_pre_hook(_cover_all_tokens, with_kwargs=True)


def _nothing() -> None:
    return None


def _pass_unseeing_tokens(_: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """A cross-attention layer adds nothing to the text before the first image. In transformers it sees every tile."""
    if (sees := kwargs.get("full_text_row_masked_out_mask")) is None:
        return output
    return torch.where(sees[:, 0].to(output.device, torch.bool), output, args[0].to(output.device))


def _cover_all_tokens(model: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TRL joins a prompt to its completion and moves the padding, but leaves the prompt's `cross_attention_mask`."""
    ids, mask, tiles = map(kwargs.get, ("input_ids", "cross_attention_mask", "aspect_ratio_mask"))
    if ids is None or mask is None or tiles is None or mask.shape[1] >= ids.shape[1]:
        return args, kwargs
    # A token sees the last run of image tokens so far.
    is_image = ids == model.config.image_token_id
    ends = is_image.cumsum(1)
    starts = torch.where(is_image & ~F.pad(is_image, (1, -1)), ends - 1, 0).cummax(1).values
    images = torch.arange(tiles.shape[1], device=ids.device)
    visible = (starts[..., None] <= images) & (images < ends[..., None])
    return args, kwargs | {"cross_attention_mask": visible[..., None] * tiles[:, None]}


class VisionEncoder(MllamaVisionEncoder):
    """transformers' own keeps every layer's output, 1.3 GB for the 11B, and ignores gradient checkpointing."""

    taps: list[int]  # The layers whose outputs are wanted. -1 is the first one's input.

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> BaseModelOutput:
        first, kept = hidden_states, []
        checkpoints = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        for index, layer in enumerate(self.layers):
            inputs = hidden_states, attention_mask
            hidden_states = recompute(layer, *inputs) if checkpoints else layer(*inputs)
            kept.append(hidden_states if index in self.taps else None)
        states: Any = hidden_states, (*kept, first)
        return BaseModelOutput(*states)
