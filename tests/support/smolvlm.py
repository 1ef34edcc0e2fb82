"""A tiny random SmolVLM: transformers' model, and its two files as llama.cpp's converter lays them out."""

import copy

import gguf
import torch
from transformers import Idefics3Config, Idefics3ForConditionalGeneration

from support import llama
from support.files import write

IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MEAN, STD = [0.5, 0.25, 0.75], [0.5, 0.25, 0.125]
TOKENIZER = copy.deepcopy(llama.TOKENIZER)
TOKENIZER.add_special_tokens(IMAGE_TOKENS)
PROJECTOR_KEYS = {
    "general.architecture": "clip",
    "clip.projector_type": "idefics3",
    "clip.vision.image_size": 32,
    "clip.vision.patch_size": 8,
    "clip.vision.embedding_length": 32,
    "clip.vision.feed_forward_length": 64,
    "clip.vision.block_count": 2,
    "clip.vision.attention.head_count": 2,
    "clip.vision.attention.layer_norm_epsilon": 1e-3,
    "clip.vision.image_mean": MEAN,
    "clip.vision.image_std": STD,
    "clip.vision.projector.scale_factor": 2,
    "clip.vision.preproc_image_size": 64,
}


@torch.no_grad()
def make(text, projector, *, tied=False, width=32, image_size=32):
    """Write both files, and return the model in them."""
    keys = llama.vocabulary_keys(TOKENIZER) | {"llama.context_length": 512, "tokenizer.chat_template": TEMPLATE}
    keys["tokenizer.ggml.token_type"][-len(IMAGE_TOKENS) :] = [3] * len(IMAGE_TOKENS)
    decoder = llama.make(text, keys, vocab_size=TOKENIZER.get_vocab_size(), tie_word_embeddings=tied)
    tower = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=decoder.config,
        vision_config=tower | {"image_size": image_size, "patch_size": 8, "layer_norm_eps": 1e-3},
        image_token_id=TOKENIZER.token_to_id("<image>"),
        scale_factor=2,
    )
    model = Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.text_model, model.lm_head = decoder.model, decoder.lm_head

    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, weight in model.named_parameters():
        if name.startswith(("model.vision_model", "model.connector")):
            weight.copy_((torch.randn_like(weight) * 0.12 + ("norm" in name and "weight" in name)).half())
            data = weight.half() if weight.ndim == 2 else weight
            stored[names.get_name(name, try_suffixes=[".weight", ".bias"])] = data.numpy()
    sizes = {"embedding_length": width, "feed_forward_length": 2 * width}
    sizes |= {"image_size": image_size, "preproc_image_size": 2 * image_size}
    write(projector, PROJECTOR_KEYS | {f"clip.vision.{name}": size for name, size in sizes.items()}, stored)
    return model
