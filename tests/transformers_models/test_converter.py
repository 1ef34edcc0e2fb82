"""llama.cpp's converter, run now on random checkpoints: small ones, and hollow ones of the published sizes."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from mllama_gguf import load_model
from support import downloads, relative_error, vision_models
from support.vision_models import CHAT, IMAGES, chat

pytestmark = pytest.mark.slow

QWENS_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The converter writes its header, and leaves a hole for the tensors.
HOLLOW = """
import gguf
def hole(self, **_):
    self.write_ti_data_to_file()
    for file, tensors in zip(self.fout, self.tensors):
        file.truncate(file.tell() + sum(each.nbytes + 64 for each in tensors.values()))
gguf.GGUFWriter.write_tensors_to_file = hole
"""


def sizes(width, ffn, layers, heads, kv_heads, vocabulary, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (width, ffn, layers, heads, kv_heads), strict=True), vocab_size=vocabulary, **more)


QWEN2 = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
QWEN3 = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
QWEN3 = {"rope_parameters": QWEN3, "head_dim": 128}
QWEN2_TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16}
QWEN2_TOWER |= {"fullatt_block_indexes": [7, 15, 23, 31]}
QWEN3_TOWER = {"num_heads": 16, "num_position_embeddings": 2304}
SMALL_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "deepstack_visual_indexes": [5, 11, 17]}
LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "deepstack_visual_indexes": [8, 16, 24]}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SIGLIP |= {"image_size": 896}
GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 1024}
GEMMA_27B = GEMMA | {"head_dim": 128, "query_pre_attn_scalar": 168}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
PUBLISHED = {
    "Qwen2.5-VL-3B": ("qwen2vl", sizes(2048, 11008, 36, 16, 2, 151936, **QWEN2), QWEN2_TOWER, TIED),
    "Qwen2.5-VL-7B": ("qwen2vl", sizes(3584, 18944, 28, 28, 4, 152064, **QWEN2), QWEN2_TOWER, UNTIED),
    "Qwen3-VL-4B": ("qwen3vl", sizes(2560, 9728, 36, 32, 8, 151936, **QWEN3), QWEN3_TOWER | SMALL_TOWER, TIED),
    "Qwen3-VL-8B": ("qwen3vl", sizes(4096, 12288, 36, 32, 8, 151936, **QWEN3), QWEN3_TOWER | LARGE_TOWER, UNTIED),
    "gemma-3-4b": ("gemma3", sizes(2560, 10240, 34, 8, 4, 262208, **GEMMA), SIGLIP, {"mm_tokens_per_image": 256}),
    "gemma-3-27b": (
        "gemma3",
        sizes(5376, 21504, 62, 32, 16, 262208, **GEMMA_27B),
        SIGLIP,
        {"mm_tokens_per_image": 256},
    ),
}


@pytest.fixture(scope="module")
def qwens_tokenizer(convert, llama_cpp):
    fields = gguf.GGUFReader(llama_cpp / downloads.QWEN_VOCABULARY).fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    vocabulary = {token: index for index, token in enumerate(tokens[:151643])}
    bpe = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    words, in_bytes = (
        pre_tokenizers.Split(Regex(QWENS_WORDS), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    )
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence([words, in_bytes]), decoders.ByteLevel()
    return vision_models.qwen_tokenizer(bpe)


def paths(folder):
    return folder / "model-F16.gguf", folder / "mmproj-model-F16.gguf"


@pytest.mark.parametrize("family", vision_models.FAMILIES)
def test_token_ids_pixel_values_and_logits_are_transformers(family, convert, qwens_tokenizer, tmp_path):
    tokenizer = vision_models.gemma_tokenizer(tmp_path) if family == "gemma3" else qwens_tokenizer
    dense = vision_models.seeded_model(family, tokenizer.get_vocab())
    theirs = vision_models.processor(family, tokenizer, dense.config.vision_config)
    vision_models.save_checkpoint(dense, theirs, tmp_path)
    convert(tmp_path, vision_models.flags(*paths(tmp_path)))

    model, processor = load_model(paths(tmp_path)[0], device="cpu", kernels="torch")
    chats, options = [chat(*IMAGES), chat(IMAGES[1], text="e\N{COMBINING GRAVE ACCENT} 猫")], {"padding": True}
    inputs, want = (each.apply_chat_template(chats, processor_kwargs=options, **CHAT) for each in (processor, theirs))
    torch.testing.assert_close(dict(inputs), dict(want), rtol=0, atol=1e-6)
    real = inputs.attention_mask.bool()
    assert relative_error(model(**inputs).logits[real], dense(**want).logits[real]) < 1e-4
    assert processor.batch_decode(inputs.input_ids) == theirs.batch_decode(want.input_ids)


def write_hollow(tensors, path):
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": "BF16",
            "shape": list(tensor.shape),
            "data_offsets": [end, end := end + 2 * tensor.numel()],
        }
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)


def settings(config):
    """Those that decide what it computes."""
    left_out = ("dtype", "_name_or_path", "_token_id", "tie_word_embeddings", "max_window_layers")
    listed = json.loads(json.dumps(config.to_dict()), parse_float=np.float32)  # As a file holds them.
    return {name: value for name, value in listed.items() if not name.endswith(left_out)}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_hollow_file_of_a_published_size_has_its_configuration(name, convert, qwens_tokenizer, tmp_path):
    family, text, tower, outer = PUBLISHED[name]
    tokenizer = vision_models.gemma_tokenizer(tmp_path) if family == "gemma3" else qwens_tokenizer
    config = vision_models.config(family, tokenizer.get_vocab(), text, tower, **outer)
    with torch.device("meta"):
        dense = getattr(transformers, vision_models.CLASSES[family])(config)
    write_hollow(vision_models.published_tensors(dense), tmp_path / "model.safetensors")
    vision_models.save_settings(dense, vision_models.processor(family, tokenizer, config.vision_config), tmp_path)
    convert(tmp_path, vision_models.flags(*paths(tmp_path)), HOLLOW)

    model, _ = load_model(paths(tmp_path)[0], device="cpu")
    assert dict(model.named_parameters()).keys() == dict(dense.named_parameters()).keys()
    for part in "text_config", "vision_config":
        assert settings(getattr(model.config, part)) == settings(getattr(config, part))
    assert model.config.image_token_id == config.image_token_id
