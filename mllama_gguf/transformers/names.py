"""llama.cpp's names for the tensors of each family, and transformers' names for the same."""

from collections.abc import Mapping
from dataclasses import dataclass

from mllama_gguf.loaders import ModelFile, StoredTensor
from mllama_gguf.loaders.decoder import block_count

# Only a saved encoder has this key. Its tensors have transformers' names and values.
VERSION_KEY, VERSION = "mllama-gguf.encoder_version", 1
_UNUSED = ("output.", "dec.")  # The output matrix, and T5's decoder.


@dataclass(frozen=True)
class Names:
    """Each maps a module's name in a file to its name in the model."""

    outer: Mapping[str, str]
    blocks: tuple[str, str]
    inner: Mapping[str, str]

    def table(self, file: ModelFile) -> dict[str, str]:
        """For every tensor that a model of this depth could have."""
        modules, (stored, own) = dict(self.outer), self.blocks
        for index in range(block_count(file.metadata)):
            modules |= {f"{stored}.{index}.{old}": f"{own}.{index}.{new}" for old, new in self.inner.items()}
        return {f"{old}.{kind}": f"{new}.{kind}" for old, new in modules.items() for kind in ("weight", "bias")}

    def renamed(self, file: ModelFile) -> dict[str, StoredTensor]:
        """The encoder's tensors under the model's names."""
        if is_saved(file):
            return dict(file.tensors)
        table = self.table(file)
        wanted = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_UNUSED)}
        if foreign := sorted(wanted.keys() - table.keys()):
            raise file.metadata.tensor_error(foreign[0], "has no place in the model")
        return {table[name]: tensor for name, tensor in wanted.items()}

    def stored_name(self, file: ModelFile, name: str) -> str:
        if is_saved(file):
            return name
        return next(old for old, new in self.table(file).items() if new == name)


def is_saved(file: ModelFile) -> bool:
    keys = file.metadata
    if (version := keys.get(VERSION_KEY, int, VERSION)) != VERSION:
        raise keys.error(f"this encoder was saved in format {version}, and this release reads {VERSION}. Upgrade it")
    return VERSION_KEY in keys.values


T5 = Names(
    {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"},
    ("enc.blk", "encoder.block"),
    {
        **{f"attn_{part}": f"layer.0.SelfAttention.{part}" for part in "qkvo"},
        "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
        "attn_norm": "layer.0.layer_norm",
        "ffn_gate": "layer.1.DenseReluDense.wi_0",
        "ffn_up": "layer.1.DenseReluDense.wi_1",
        "ffn_down": "layer.1.DenseReluDense.wo",
        "ffn_norm": "layer.1.layer_norm",
    },
)


def _decoder(prefix: str, norms: Mapping[str, str]) -> Names:
    """The rows of q and k are as trained: llama.cpp reorders them only for `llama`."""
    inner = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "attn_output": "self_attn.o_proj",
        "attn_norm": "input_layernorm",
        **norms,
    }
    outer = {"token_embd": f"{prefix}embed_tokens", "output_norm": f"{prefix}norm"}
    return Names(outer, ("blk", f"{prefix}layers"), inner)


QWEN3 = _decoder("model.", {"ffn_norm": "post_attention_layernorm"})
QWEN2_VL = _decoder("model.language_model.", {"ffn_norm": "post_attention_layernorm"})
GEMMA = _decoder(
    "",
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)
