"""The models that `load_model` builds: a table for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import Idefics3ForConditionalGeneration, LlamaForCausalLM, PreTrainedModel

from mllama_gguf.transformers import configs, names, processors
from mllama_gguf.transformers.checkpoint import Checkpoint, Settings
from mllama_gguf.transformers.transforms import deinterleave_qk, take_rope_freqs, unswap_vision_ffn


@dataclass(frozen=True)
class Architecture:
    model_class: type[PreTrainedModel]
    config: Callable[[Checkpoint], Settings]
    names: names.Names
    before_fill: tuple[Callable[[Any, Checkpoint], None], ...] = ()  # Given the empty model. They read no weight.
    after_fill: tuple[Callable[[Any], None], ...] = ()
    # Only with a projector:
    processor: Callable[[Checkpoint, Any, Any], Any] | None = None  # Given the configuration and the tokenizer.
    projector_output: str = ""  # Its last matrix, which must have the decoder's width.
    image_tokens: tuple[str, ...] = ()  # The decoder's vocabulary must have these.


# By the text file's `general.architecture`, and then by the projector's `clip.projector_type`.
ARCHITECTURES: dict[str, dict[str | None, Architecture]] = {
    "llama": {
        None: Architecture(
            LlamaForCausalLM,
            configs.llama,
            names.LLAMA,
            before_fill=(take_rope_freqs,),
            after_fill=(deinterleave_qk,),
        ),
        "idefics3": Architecture(
            Idefics3ForConditionalGeneration,
            configs.idefics3,
            names.IDEFICS3,
            before_fill=(take_rope_freqs, unswap_vision_ffn),
            after_fill=(deinterleave_qk,),
            processor=processors.idefics3,
            projector_output="mm.model.fc.weight",
            image_tokens=("<image>", "<fake_token_around_image>", "<end_of_utterance>"),
        ),
    },
}
