"""Encoders in files that have no model keys, as calcuis' converter and stable-diffusion.cpp write them.

Such an encoder is given llama.cpp's tensor names and keys, and is then like any other. Its sizes come from its shapes.
What no shape shows is the same in all of a family's models that diffusion pipelines use.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

import torch

from mllama_gguf.loaders import Metadata, ModelFile, StoredTensor
from mllama_gguf.loaders.files import open_gguf
from mllama_gguf.loaders.model_file import is_vision
from mllama_gguf.loaders.parts import TRANSFORMER, VAE, parts_of
from mllama_gguf.packing.state_dict import Rename
from mllama_gguf.transformers import names
from mllama_gguf.transformers.checkpoint import Settings

CLIP = "clip_text"  # llama.cpp has no architecture for it: its `clip` is a vision tower.

_EMBEDDING = re.compile(r"(?:^|\.)(?:shared|embed_tokens|token_embd|token_embedding)\.weight$")
_UNUSED = re.compile(r"^(?:decoder|vision_model|visual_projection)\.|(?:logit_scale|position_ids|spiece_model)$")
_OPEN_CLIP = {
    r"^model\.token_embedding\.": "embeddings.token_embedding.",
    r"^model\.positional_embedding$": "embeddings.position_embedding.weight",
    r"^model\.transformer\.resblocks\.": "encoder.layers.",
    r"^model\.ln_final\.": "final_layer_norm.",
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.attn\.in_proj_": ".self_attn.in_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}
_DEEPSTACK = {24: (5, 11, 17), 27: (8, 16, 24)}  # By the depth of Qwen3-VL's tower.


def has_keys(file: ModelFile) -> bool:
    return any(key.endswith((".block_count", ".embedding_length")) for key in file.metadata.values)


def is_clip(part: ModelFile) -> bool:
    return any(name.endswith("token_embedding.weight") for name in part.tensors)


def encoders_of(file: ModelFile) -> dict[str, ModelFile]:
    """Those of `parts_of(file)` that are text encoders."""
    parts = {name: part for name, part in parts_of(file).items() if name not in (TRANSFORMER, VAE)}
    return {name: part for name, part in parts.items() if any(map(_EMBEDDING.search, part.tensors))}


def main_encoder(file: ModelFile) -> ModelFile:
    """The only one, or else the one that is not CLIP."""
    encoders = encoders_of(file)
    if not encoders:
        raise file.metadata.error("it holds no text encoder: it has no model keys, and no token embedding")
    first, *others = [part for part in encoders.values() if not is_clip(part)] or encoders.values()
    if others:
        found = ", ".join(name or "one without a prefix" for name in encoders)
        raise file.metadata.error(f"it holds several text encoders ({found:.200}). load_pipeline takes them all")
    return first


def with_keys(part: ModelFile) -> ModelFile:
    """An encoder under transformers', OpenCLIP's or llama.cpp's names, as llama.cpp's converter would write it."""
    encoder = _Encoder(part, {name: tensor for name, tensor in part.tensors.items() if not _UNUSED.search(name)})
    is_t5 = any(name.startswith(("encoder.block.", "enc.blk.")) for name in part.tensors)
    keys = _clip(encoder) if is_clip(part) else _t5(encoder) if is_t5 else _qwen(encoder)
    own = {} if is_clip(part) else part.metadata.starting_with("tokenizer.")
    return replace(part, metadata=Metadata(part.metadata.path, own | keys), tensors=encoder.tensors)


@dataclass
class _Encoder:
    file: ModelFile
    tensors: dict[str, StoredTensor]

    def rename(self, stored_name: Rename) -> None:
        self.tensors = {stored_name(name): tensor for name, tensor in self.tensors.items()}

    def shape(self, module: str, ndim: int = 2) -> tuple[int, ...]:
        if (tensor := self.tensors.get(name := f"{module}.weight")) is None:
            raise self.file.metadata.tensor_error(name, "is missing")
        if len(tensor.shape) != ndim or 0 in tensor.shape:
            raise self.file.metadata.tensor_error(name, f"has the shape {tensor.shape}, and not {ndim} dimensions")
        return tensor.shape

    def sizes(self, blocks: str) -> Settings:
        """Of the stack whose tensors' names start with `blocks`."""
        ffn_width, width = self.shape(f"{blocks}.0.ffn_up")
        count = len({match[1] for name in self.tensors if (match := re.match(rf"{blocks}\.(\d+)\.", name))})
        return {"embedding_length": width, "feed_forward_length": ffn_width, "block_count": count}

    def heads(self, projection: str, head_size: int) -> int:
        if (rows := self.shape(projection)[0]) % head_size:
            cause = f"has {rows} rows. With no keys to say otherwise, they must be heads of {head_size}"
            raise self.file.metadata.tensor_error(f"{projection}.weight", cause)
        return rows // head_size


def _under(prefix: str, keys: Settings) -> Settings:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _model(architecture: str, keys: Settings) -> Settings:
    return {"general.architecture": architecture} | _under(architecture, keys)


def _t5(encoder: _Encoder) -> Settings:
    if tied := encoder.tensors.pop("encoder.embed_tokens.weight", None):
        encoder.tensors.setdefault("shared.weight", tied)
    encoder.tensors.pop("lm_head.weight", None)
    encoder.rename(names.T5)
    buckets, heads = encoder.shape("enc.blk.0.attn_rel_b")
    attention = {"head_count": heads, "relative_buckets_count": buckets}
    attention["key_length"] = encoder.shape("enc.blk.0.attn_q")[0] // heads
    return _model("t5encoder", encoder.sizes("enc.blk") | _under("attention", attention) | {"context_length": 512})


def _qwen(encoder: _Encoder) -> Settings:
    """Qwen3 norms each head of its queries, and Qwen2.5 gives them a bias. Other decoders have neither."""
    is_vl = any(re.search(r"\b(?:visual|language_model)\.", name) for name in encoder.tensors)
    is_gemma = any(re.search("post_ffw_norm|post_feedforward", name) for name in encoder.tensors)
    is_third = any(name.endswith("q_norm.weight") for name in encoder.tensors)
    encoder.rename(names.QWEN3_VL if is_third else names.QWEN2_VL)
    if is_gemma or not (is_third or "blk.0.attn_q.bias" in encoder.tensors):
        raise encoder.file.metadata.error(
            "it has no model keys, and only a T5, UMT5, CLIP, Qwen3, Qwen3-VL or Qwen2.5-VL is known by its tensors. "
            "Use a file that llama.cpp converted"
        )
    head_size = encoder.shape("blk.0.attn_q_norm", 1)[0] if is_third else 128
    keys = encoder.sizes("blk") | {
        "attention.head_count": encoder.heads("blk.0.attn_q", head_size),
        "attention.head_count_kv": encoder.heads("blk.0.attn_k", head_size),
        "attention.key_length": head_size,
    }
    if is_third and not is_vl:
        return _model("qwen3", keys | {"context_length": 40960, "rope.freq_base": 1e6})
    if is_third:
        keys |= {"context_length": 262144, "rope.freq_base": 5e6, "rope.dimension_sections": [24, 20, 20, 0]}
    else:
        keys |= {"context_length": 128000, "rope.freq_base": 1e6, "rope.dimension_sections": [16, 24, 24, 0]}
    tower = _qwen_tower(encoder, is_third) if any(map(is_vision, encoder.tensors)) else {}
    return _model("qwen3vl" if is_third else "qwen2vl", keys) | tower


def _qwen_tower(encoder: _Encoder, is_third: bool) -> Settings:
    keys = encoder.sizes("v.blk") | {"attention.head_count": 16}
    keys["patch_size"] = patch = _split_patch_frames(encoder, keys["embedding_length"])
    if not is_third:
        return {"clip.projector_type": "qwen2.5vl_merger"} | _under("clip.vision", keys | {"n_wa_pattern": 8})
    keys["image_size"] = patch * math.isqrt(encoder.shape("v.position_embd")[0])
    depth = keys["block_count"]
    keys["is_deepstack_layers"] = [block in _DEEPSTACK.get(depth, ()) for block in range(depth)]
    return {"clip.projector_type": "qwen3vl_merger"} | _under("clip.vision", keys)


def _split_patch_frames(encoder: _Encoder, width: int) -> int:
    """Returns the side of a patch. GGUF holds four dimensions, so converters fold the convolution's five."""
    if (whole := encoder.tensors.get(name := "v.patch_embd.weight")) is None:
        raise encoder.file.metadata.tensor_error(name, "is missing")
    side = math.isqrt(math.prod(whole.shape) // (width * 6))
    if math.prod(shape := (width, 3, 2, side, side)) != math.prod(whole.shape):
        raise encoder.file.metadata.tensor_error(name, f"has the shape {whole.shape}, and is no patch of two frames")

    def frame(index: int) -> torch.Tensor:
        return whole.floats().view(shape)[:, :, index].contiguous()

    for index, each in enumerate([name, f"{name}.1"]):
        encoder.tensors[each] = StoredTensor.computed(partial(frame, index), (width, 3, side, side))
    return side


def _clip(encoder: _Encoder) -> Settings:
    for pattern, replacement in _OPEN_CLIP.items():
        encoder.rename(partial(re.sub, pattern, replacement))
    tensors = encoder.tensors
    for name in [name for name in tensors if ".in_proj." in name]:
        fused = tensors.pop(name)
        tensors |= {name.replace(".in_proj.", f".{part}_proj."): _third(fused, at) for at, part in enumerate("qkv")}
    for name in [name for name in tensors if name.endswith("text_projection")]:
        matrix = tensors.pop(name)
        tensors["text_projection.weight"] = _transposed(matrix) if _is_open_clip(encoder.file, name) else matrix
    encoder.rename(names.CLIP)
    keys = encoder.sizes("blk") | {"context_length": encoder.shape("position_embd")[0]}
    return _model(CLIP, keys | {"attention.head_count": encoder.heads("blk.0.attn_q", 64)})


def _is_open_clip(part: ModelFile, projection: str) -> bool:
    """Its projection is `[in, out]`, and square. stable-diffusion.cpp gives transformers' the same name."""
    if projection != "text_model.text_projection" or any("in_proj" in name for name in part.tensors):
        return True
    # Its older releases also split `in_proj`. Only SD 2 and SDXL have this prefix, and they hold OpenCLIP.
    return any(name.startswith("cond_stage_model.") for name in open_gguf(part.source, disable_mmap=True).tensors)


def _third(fused: StoredTensor, index: int) -> StoredTensor:
    """Of its rows, which stay on the file's map."""
    shape = fused.shape[0] // 3, *fused.shape[1:]
    if len(shape) == 1 or not fused.has_whole_rows:
        return StoredTensor.computed(lambda: fused.floats().chunk(3)[index], shape)
    return StoredTensor(lambda: fused.read().chunk(3)[index], fused.qtype, shape)


def _transposed(matrix: StoredTensor) -> StoredTensor:
    return StoredTensor.computed(lambda: matrix.floats().t().contiguous(), matrix.shape[::-1])
