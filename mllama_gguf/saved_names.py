"""The names by which saved pipelines find their components' classes. They are stored data, so none is ever removed.

diffusers writes each component's module and class into `model_index.json`. To load, it looks in that module, once the
program has imported it, for the class and for the library's base class. Our classes give `mllama_gguf` as their module,
so that the package's own modules are free to move.
"""

import importlib
import importlib.util

# What earlier releases recorded, with their parents. Each is another name for the package itself.
FORMER_MODULES = (
    "diffusion.models",
    "model",
    "model.mllama",
    "text_encoder",
    "text_encoder.llama",
    "text_encoder.models",
    "text_encoder.tokenizer",
    "weights",
    "weights.pretrained",
)
_ENCODERS = "T5", "UMT5", "Qwen3", "Qwen2VL", "Qwen3VL", "Gemma2", "Gemma3", "CLIP", "ProjectedCLIP"
_HOMES = {
    "MllamaProcessor": "mllama_gguf.mllama.processor",
    "LlamaTextEncoder": "mllama_gguf.transformers.llama_encoder",
    "TekkenTokenizer": "mllama_gguf.transformers.tokenizer",
    "TextOnlyTokenizer": "mllama_gguf.transformers.text_only",
    **dict.fromkeys(["Qwen2_5_VLProcessor", "Qwen3VLProcessor"], "mllama_gguf.transformers.no_videos"),
    **{f"{family}TextEncoder": "mllama_gguf.transformers.encoders" for family in _ENCODERS},
    "ModelMixin": "diffusers",
    "PreTrainedModel": "transformers",
    "PreTrainedTokenizerFast": "transformers",
    "ProcessorMixin": "transformers",
}


def find_class(name: str) -> type | None:
    """One of those above, or the packed subclass of one of diffusers' models."""
    if home := _HOMES.get(name):
        is_installed = importlib.util.find_spec(home.partition(".")[0])
        return getattr(importlib.import_module(home), name) if is_installed else None
    if not name[:1].isupper():
        return None
    return importlib.import_module("mllama_gguf.diffusion.loader").packed_class(name)
