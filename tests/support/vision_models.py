"""Small random Qwen2.5-VLs, Qwen3-VLs and Gemma 3s: as transformers' models, and as llama.cpp's converter wrote them.

The weights come from a seed, so the oracle owes nothing to our reading of the files. To write the files anew:

    PYTHONPATH=examples:tests python -m support.vision_models
"""

import copy
import json
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import normalizers

from support import downloads, llama, noise

DATA = Path(__file__).parent.parent / "data" / "vision"
CLASSES = {
    "qwen2vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3vl": "Qwen3VLForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
}
FAMILIES = list(CLASSES)
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"]
CHAT = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
IMAGES = noise((150, 200)), noise((90, 60), 1)


def files(family):
    return DATA / f"{family}-F16.gguf", DATA / f"mmproj-{family}-F16.gguf"


def chat(*images, text=llama.TEXT):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [{"type": "text", "text": "7 "}, *parts, {"type": "text", "text": text}]}]


def _template(start, end, image):
    return (
        f"{{{{ bos_token or '' }}}}{{% for m in messages %}}{start}{{{{ m.role + '\n' }}}}"
        "{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for part in m.content %}}{{{{ part.text or '{image}' }}}}{{% endfor %}}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}{{{{ 'assistant\n' }}}}{{% endif %}}"
    )


def qwen_tokenizer(bpe=llama.TOKENIZER):
    bpe = copy.deepcopy(bpe)
    bpe.normalizer = normalizers.NFC()
    bpe.add_special_tokens([*llama.SPECIAL, *QWEN_TOKENS])
    template = _template("<|im_start|>", "<|im_end|>", "<|vision_start|><|image_pad|><|vision_end|>")
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **roles)


def gemma_tokenizer(folder):
    """Trains a SentencePiece model with Gemma's settings, and leaves it in `folder`."""
    import sentencepiece

    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([llama.TEXT, "user assistant"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=360,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            eos_piece="<eos>",
            bos_piece="<bos>",
            user_defined_symbols=[*GEMMA_TOKENS, "\n", "\n\n"],
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    template = _template("<start_of_turn>", "<end_of_turn>", "<start_of_image>")
    options = {"add_bos_token": True, "mask_token": None, "extra_special_tokens": GEMMA_TOKENS[:2]}
    return transformers.GemmaTokenizer.from_pretrained(folder, chat_template=template, **options, **named)


def processor(family, tokenizer, tower):
    """With the settings that each was published with."""
    template, halves = tokenizer.chat_template, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=dict.fromkeys(["height", "width"], tower.image_size))
        images.image_seq_length = 256 if tower.image_size == 896 else 4
        return transformers.Gemma3Processor(images, tokenizer, template, images.image_seq_length)
    if family == "qwen2vl":
        kind, sizes = transformers.Qwen2_5_VLProcessor, {"min_pixels": 3136, "max_pixels": 12845056}
    else:
        kind, sizes = transformers.Qwen3VLProcessor, {"min_pixels": 65536, "max_pixels": 16777216, "patch_size": 16}
    images = transformers.Qwen2VLImageProcessorPil(**sizes, **halves if family == "qwen3vl" else {})
    with mock.patch.object(kind, "check_argument_for_proper_class"):  # A video processor needs torchvision.
        return kind(images, tokenizer, None, template)


def config(family, tokens, text=(), tower=(), **outer):
    """`tokens` maps each to its id. The other arguments take the place of the small sizes."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(tokens), "num_hidden_layers": 3, "rms_norm_eps": 1e-6, "bos_token_id": None}
    vision = {"hidden_size": 32, "intermediate_size": 48}
    if family == "gemma3":
        sizes |= {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
        sizes |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
        vision |= {"vision_use_head": False}
        named = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
        own = {f"{role}_token_index": tokens[token] for role, token in named.items()} | {"mm_tokens_per_image": 4}
    else:
        roles = "vision_start", "vision_end", "image", "video"
        own = {f"{role}_token_id": tokens[token] for role, token in zip(roles, QWEN_TOKENS, strict=True)}
        sizes |= {"eos_token_id": tokens["<|im_end|>"]}
        vision |= {"depth": 4, "num_heads": 2, "out_hidden_size": dict(text).get("hidden_size", 64)}
    if family == "qwen2vl":
        sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
        vision |= {"fullatt_block_indexes": [1, 3], "tokens_per_second": 2}
    elif family == "qwen3vl":
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
        sizes |= {"head_dim": 32, "rope_parameters": rope}
        vision |= {"deepstack_visual_indexes": [1, 2], "num_position_embeddings": 36}
        own |= {"tie_word_embeddings": True}
    kind = getattr(transformers, CLASSES[family]).config_class
    return kind(text_config=sizes | dict(text), vision_config=vision | dict(tower), **own | outer)


@torch.no_grad()
def seeded_model(family, tokens):
    """Its weights fit float16."""
    model = getattr(transformers, CLASSES[family])(config(family, tokens))
    for name, weight in model.named_parameters():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=weight.shape)
        is_norm = weight.ndim == 1 and name.endswith("weight")
        values = values * 0.2 + is_norm if weight.ndim == 1 else values * weight[0].numel() ** -0.5
        weight.copy_(torch.from_numpy(values.astype(np.float16)))
    return model.eval().requires_grad_(False)


def oracle(family):
    tokens = gguf.GGUFReader(files(family)[0]).fields["tokenizer.ggml.tokens"].contents()
    return seeded_model(family, {token: index for index, token in enumerate(tokens)})


def published_tensors(model):
    """Under the names that they have on the Hub, which are those that the converter reads."""
    moves = {
        "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
        "gemma3": {
            "model.language_model.": "language_model.model.",
            "model.vision_tower.": "vision_tower.vision_model.",
            "model.multi_modal": "multi_modal",
        },
    }.get(model.config.model_type, {})

    def moved(name):
        return next((name.replace(old, new) for old, new in moves.items() if name.startswith(old)), name)

    return {moved(name): weight for name, weight in model.named_parameters()}


def save_checkpoint(model, theirs, folder):
    save_file(published_tensors(model), folder / "model.safetensors")
    save_settings(model, theirs, folder)


def save_settings(model, theirs, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    theirs.tokenizer.save_pretrained(folder)
    theirs.image_processor.save_pretrained(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    added = {index: token.__getstate__() for index, token in theirs.tokenizer.added_tokens_decoder.items()}
    path.write_text(json.dumps(settings | {"added_tokens_decoder": added}), encoding="utf-8")


def flags(text, projector, kind="f16"):
    return {text: f"--outtype {kind}", projector: f"--outtype {kind} --mmproj"}


if __name__ == "__main__":
    # The converter knows a splitting only by the ids of a published vocabulary.
    splitting = "import conversion.base; conversion.base.TextModel.get_vocab_base_pre = lambda *_: 'smollm'"
    convert = downloads.llama_cpp_converter(Path(tempfile.mkdtemp()))
    DATA.mkdir(exist_ok=True)
    for family in FAMILIES:
        (folder := Path(tempfile.mkdtemp()) / family).mkdir()
        tokenizer = gemma_tokenizer(folder) if family == "gemma3" else qwen_tokenizer()
        model = seeded_model(family, tokenizer.get_vocab())
        save_checkpoint(model, processor(family, tokenizer, model.config.vision_config), folder)
        convert(folder, flags(*files(family)), splitting)
