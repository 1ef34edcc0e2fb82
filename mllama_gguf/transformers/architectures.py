"""The models that `load_model` and `load_text_encoder` build: a table for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mllama_gguf.packing.state_dict import Rename
from mllama_gguf.transformers import configs, gemma, mllama, names, processors, templates, transforms, vision_configs
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings


@dataclass(frozen=True)
class Architecture:
    model_class: str  # Its name in transformers, which imports each only when it is asked for.
    config: Callable[[Checkpoint], Settings]
    stored_name: Rename
    # From the converter's tensors to transformers'. A saved file has been through these.
    convert: tuple[Callable[[Checkpoint], None], ...] = ()
    # Of a tensor whose rows are interleaved within each head, the size of one. Otherwise 0.
    interleaved: Callable[[Checkpoint, str], int] | None = None
    before_fill: tuple[Callable[[Any, Checkpoint], None], ...] = ()  # Given the empty model.
    after_fill: tuple[Callable[[Any], None], ...] = ()
    sampling: Settings = field(default_factory=dict)  # Where a file stores none.
    chat_template: str | None = None  # Where a file has none that will do.
    # Only with a projector:
    processor: Callable[[Checkpoint, Any, Any], Any] | None = None  # Given the configuration and the tokenizer.
    projector_output: tuple[str, int] = ("", 0)  # Its last matrix, and the axis that has the decoder's width.
    image_tokens: tuple[str, ...] = ()  # The decoder's vocabulary must have these.
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # The processor reads these from the tokenizer.


_LLAMA = Architecture(
    "LlamaForCausalLM",
    configs.llama,
    names.LLAMA,
    interleaved=transforms.interleaved_qk,
    before_fill=(transforms.take_rope_freqs,),
)
_IDEFICS3 = replace(
    _LLAMA,
    model_class="Idefics3ForConditionalGeneration",
    config=vision_configs.idefics3,
    stored_name=names.IDEFICS3,
    convert=(transforms.unswap_vision_ffn,),
    processor=processors.idefics3,
    projector_output=("mm.model.fc.weight", 0),
    image_tokens=("<image>", "<fake_token_around_image>", "<end_of_utterance>"),
)

_MLLAMA_TEXT = Architecture(
    "MllamaForCausalLM",
    mllama.text_config,
    mllama.stored_name,
    convert=(mllama.untanh_gates,),
    interleaved=mllama.interleaved,
    before_fill=(mllama.name_base_model, transforms.take_rope_freqs, mllama.fit_shapes),
    sampling={"temperature": 0.6, "top_p": 0.9},
    chat_template=templates.LLAMA3,
)
_MLLAMA = replace(
    _MLLAMA_TEXT,
    model_class="MllamaForConditionalGeneration",
    config=mllama.config,
    after_fill=(mllama.follow_meta,),
    processor=processors.mllama,
)

_QWEN2 = Architecture("Qwen2ForCausalLM", configs.qwen, names.LLAMA)
_QWEN3 = replace(_QWEN2, model_class="Qwen3ForCausalLM")
_QWEN2_VL = Architecture(
    "Qwen2_5_VLForConditionalGeneration",
    vision_configs.qwen2_vl,
    names.QWEN2_VL,
    convert=(transforms.unswap_vision_ffn, transforms.join_patch_frames, transforms.join_vision_qkv),
    chat_template=templates.CHATML,
    processor=processors.qwen2_vl,
    projector_output=("mm.2.weight", 0),
    image_tokens=tuple(vision_configs.QWEN_TOKENS.values()),
)
_QWEN3_VL = replace(
    _QWEN2_VL,
    model_class="Qwen3VLForConditionalGeneration",
    config=vision_configs.qwen3_vl,
    stored_name=names.QWEN3_VL,
    convert=(*_QWEN2_VL.convert, transforms.number_deepstack),
    processor=processors.qwen3_vl,
)

_GEMMA2 = Architecture(
    "Gemma2ForCausalLM",
    configs.gemma2,
    names.GEMMA,
    convert=(transforms.subtract_one_from_norms,),
    before_fill=(transforms.plain_embedding,),
    after_fill=(transforms.scale_embedding, gemma.widen_residual),
)
_GEMMA3_TEXT = replace(_GEMMA2, model_class="Gemma3ForCausalLM", config=configs.gemma3)
_GEMMA3 = replace(
    _GEMMA2,
    model_class="Gemma3ForConditionalGeneration",
    config=vision_configs.gemma3,
    convert=(*_GEMMA2.convert, transforms.unswap_vision_ffn),
    chat_template=templates.GEMMA,
    processor=processors.gemma3,
    projector_output=("mm.input_projection.weight", -1),
    image_tokens=("<start_of_image>", "<end_of_image>"),
    named_tokens=vision_configs.GEMMA_TOKENS,
)

# Only encoders.
T5 = Architecture("T5EncoderModel", configs.t5, names.T5)
CLIP = Architecture("CLIPTextModel", configs.clip, names.CLIP)

# By the text file's `general.architecture`, and then by the projector's type.
ARCHITECTURES: dict[str, dict[str | None, Architecture]] = {
    "llama": {None: _LLAMA, "idefics3": _IDEFICS3},
    "mllama": {None: _MLLAMA_TEXT, "mllama": _MLLAMA},
    "mistral3": {None: replace(_LLAMA, model_class="MistralForCausalLM", config=configs.mistral)},
    "qwen2": {None: _QWEN2},
    "qwen2vl": {None: _QWEN2, "qwen2.5vl_merger": _QWEN2_VL},
    "qwen3": {None: _QWEN3},
    "qwen3vl": {None: _QWEN3, "qwen3vl_merger": _QWEN3_VL},
    "gemma2": {None: _GEMMA2},
    "gemma3": {None: _GEMMA3_TEXT, "gemma3": _GEMMA3},
}
