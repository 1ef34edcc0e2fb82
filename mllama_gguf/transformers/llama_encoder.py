"""Our decoder's layers, behind the interface of transformers' Llama."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from mllama_gguf.dynamo import room_for_variants
from mllama_gguf.loaders import ModelFile, SourceLike, one_snapshot, saved
from mllama_gguf.mllama.checkpoint import read_checkpoint
from mllama_gguf.mllama.model import MllamaModel, checked_model, fill_model
from mllama_gguf.mllama.names import file_name
from mllama_gguf.mllama.text import rotations
from mllama_gguf.packing.float16 import normed, widened
from mllama_gguf.packing.mapped_files import check_before_forward
from mllama_gguf.packing.offload import refuse_compiled_groups
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.pretrained import Pretrained
from mllama_gguf.quant.layers import use_precision
from mllama_gguf.transformers.encoder import open_encoder


class LlamaTextEncoder(Pretrained, LlamaForCausalLM):  # type: ignore[misc]
    """The hidden states of a Llama, from our own layers. It has no output matrix, and gives no attention weights.

    It takes only its name from its base class, which diffusers checks for.
    """

    stored_name, check_saved = staticmethod(file_name), staticmethod(MllamaModel.check_saved)
    _tied_weights_keys = None  # type: ignore[assignment]
    _no_split_modules = ["SelfAttentionLayer"]  # noqa: RUF012

    def __init__(self, model: MllamaModel) -> None:
        self.text_config = text = model.text_config
        config = LlamaConfig(
            vocab_size=text.embedding_rows,
            hidden_size=text.width,
            intermediate_size=text.ffn_width,
            num_hidden_layers=text.layers,
            num_attention_heads=text.heads,
            num_key_value_heads=text.kv_heads,
            head_dim=text.head_size,
            rms_norm_eps=text.norm_eps,
        )
        PreTrainedModel.__init__(self, config)  # The base class's own would allocate a dense Llama.
        self.token_embd, self.blk, self.output_norm = model.token_embd, model.blk, model.output_norm
        self.origin = model.origin and model.origin.with_keys({saved.ENCODER_KEY: True})
        self.register_forward_pre_hook(check_before_forward)
        self.register_forward_pre_hook(refuse_compiled_groups)
        self.eval()

    @classmethod
    @one_snapshot()
    def from_gguf(cls, source: SourceLike, **options: Any) -> Self:
        chosen = LoadOptions.of_component(**options)
        return cls.from_file(open_encoder(source, chosen.files), chosen)

    @classmethod
    def from_file(cls, file: ModelFile, options: LoadOptions) -> Self:
        if file.metadata.architecture != "llama":
            raise file.metadata.error(f"this is not a {cls.__name__}. Load it with load_text_encoder")
        model = checked_model(MllamaModel, checkpoint := read_checkpoint(file))
        del model.output  # Before it is read or moved.
        encoder = cls(fill_model(model, checkpoint, options)).to(options.dtype)
        use_precision(encoder, options.precision)
        return options.place(encoder, model.partition(options.dtype, max_length=0))  # It has no cache.

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.token_embd

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A text encoder gives only hidden states. To generate, load the file with MllamaPipeline.")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        """`last_hidden_state`, and if asked `hidden_states`: each layer's input, and then the normed last output.

        As in transformers, padding has a position like any token, and attends to the real tokens before it.
        """
        if input_ids.ndim != 2 or (attention_mask is not None and attention_mask.shape != input_ids.shape):
            raise ValueError("input_ids and attention_mask must both have the shape [batch, tokens].")
        positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        visible = positions[:, None, :] <= positions[:, :, None]
        if attention_mask is not None:
            visible = visible & attention_mask.bool()[:, None]
        rotation = rotations(positions, self.text_config)

        x, states, dtype = widened(self.token_embd(input_ids)), [], self.output_norm.weight.dtype
        with room_for_variants():
            for layer in self.blk:
                if output_hidden_states:
                    states.append(x.to(dtype))
                x = layer(x, positions, rotation, visible, None)
        x = normed(self.output_norm, x)
        output = BaseModelOutputWithPast(x, hidden_states=(*states, x) if output_hidden_states else None)
        return output.to_tuple() if return_dict is False else output
