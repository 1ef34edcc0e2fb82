"""Small MLlamas in transformers, corrected to compute what Meta's code does."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import MllamaConfig, MllamaForConditionalGeneration

from toy.vocabulary import CHAT_TEMPLATE

GRIDS = [[1, 1], [1, 2], [1, 3], [1, 4], [2, 1], [2, 2], [3, 1], [4, 1]]


def small_config(tokenizer: Tokenizer, *, width: int, layers: int, patch_size: int) -> dict[str, Any]:
    """A `config.json`, as on the Hub, with cross-attention in layers 1 and 3 and tiles of 56 pixels."""
    token = tokenizer.token_to_id
    return {
        "architectures": ["MllamaForConditionalGeneration"],
        "model_type": "mllama",
        "image_token_index": token("<|image|>"),
        "text_config": {
            "vocab_size": token("<|image|>"),
            "hidden_size": width,
            "intermediate_size": 256,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "cross_attention_layers": [1, 3],
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
            "tie_word_embeddings": False,
            "bos_token_id": token("<|begin_of_text|>"),
            "eos_token_id": [token("<|end_of_text|>"), token("<|eom_id|>"), token("<|eot_id|>")],
            "pad_token_id": token("<|finetune_right_pad_id|>"),
        },
        "vision_config": {
            "hidden_size": 64,
            "intermediate_size": 256,
            "attention_heads": 4,
            "num_hidden_layers": 3,
            "num_global_layers": 1,
            "intermediate_layers_indices": [1, 2],
            "vision_output_dim": 192,
            "image_size": 56,
            "patch_size": patch_size,
            "num_channels": 3,
            "max_num_tiles": 4,
            "norm_eps": 1e-5,
            "hidden_act": "gelu",
            "supported_aspect_ratios": GRIDS,
        },
    }


def image_processor(tile_size: int = 56) -> Any:
    return transformers.MllamaImageProcessorPil(
        size={"height": tile_size, "width": tile_size},
        image_mean=[0.48145466, 0.4578275, 0.40821073],
        image_std=[0.26862954, 0.26130258, 0.27577711],
    )


def corrected_model(config: dict[str, Any]) -> MllamaForConditionalGeneration:
    """transformers' model, less its two departures from Meta's."""
    config = copy.deepcopy(config)
    # Meta taps the input of each listed vision layer, transformers its output.
    vision = config["vision_config"]
    vision["intermediate_layers_indices"] = [index - 1 for index in vision["intermediate_layers_indices"]]
    model = MllamaForConditionalGeneration(MllamaConfig(**config))

    # In Meta's code a cross-attention layer adds nothing to text that sees no image.
    def skip_masked_rows(_: torch.nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        return torch.where(kwargs["full_text_row_masked_out_mask"][:, 0].bool(), output, args[0])

    for index in config["text_config"]["cross_attention_layers"]:
        model.model.language_model.layers[index].register_forward_hook(skip_masked_rows, with_kwargs=True)
    return model


@torch.no_grad()
def clear_empty_tiles(model: MllamaForConditionalGeneration) -> None:
    """Zero the embeddings of the tiles that each grid leaves empty, as they are in Meta's checkpoints."""
    vision = model.model.vision_model
    for table in (
        vision.pre_tile_positional_embedding.embedding,
        vision.post_tile_positional_embedding.embedding,
        vision.gated_positional_embedding.tile_embedding,
    ):
        for tiles, (rows, columns) in zip(table.weight.view(9, 4, -1), [[0, 0], *GRIDS], strict=True):
            tiles[rows * columns :] = 0


def save_checkpoint(
    model: MllamaForConditionalGeneration, config: dict[str, Any], tokenizer: Tokenizer, folder: Path
) -> None:
    """Write a folder with the file and tensor names of Meta's repositories on the Hub."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        tensors[name.replace("lm_head", "language_model.lm_head")] = tensor.half().contiguous()
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": config["text_config"]["eos_token_id"]},
        "tokenizer_config.json": {
            "bos_token": "<|begin_of_text|>",
            "eos_token": "<|eot_id|>",
            "pad_token": "<|finetune_right_pad_id|>",
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
