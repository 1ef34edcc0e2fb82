"""Opens a GGUF file as a canonical checkpoint.

Canonical means the names and conventions of Ollama 0.7.1 and later, with these made uniform:

- A gate holds the factor to multiply by, not the value before tanh.
- The cross-attention q and k norms are in the order of their projections' rows.
- The patch embedding is a matrix over flattened patches.
"""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mllama_gguf.errors import GGUFError
from mllama_gguf.loaders.header import Buffer, read_header
from mllama_gguf.loaders.metadata import Metadata
from mllama_gguf.loaders.source import resolve
from mllama_gguf.quant.formats import FORMATS, dequantize


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the file holds it."""

    data: Tensor  # uint8, flat
    qtype: GGMLQuantizationType
    shape: tuple[int, ...]

    @classmethod
    def of(cls, values: Tensor) -> "StoredTensor":
        return cls(values.flatten().view(torch.uint8), GGMLQuantizationType.F32, tuple(values.shape))

    def packed(self) -> Tensor:
        """uint8 `[rows, bytes per row]`."""
        return self.data.view(self.shape[0], -1)

    def floats(self) -> Tensor:
        """The values in float32. A tensor stored that way is not copied."""
        if self.qtype == GGMLQuantizationType.F32 and self.data.data_ptr() % 4 == 0:
            return self.data.view(torch.float32).view(self.shape)
        return dequantize(self.data, self.qtype).view(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def load_checkpoint(source: str | os.PathLike[str], *, disable_mmap: bool = False) -> Checkpoint:
    """The tensors lie on a copy-on-write map of the file, which closes when the last of them is freed."""
    path = resolve(source)
    data = _read(path, disable_mmap)
    try:
        values, infos = read_header(data)
    except GGUFError as error:
        raise GGUFError(f"{path}: {error}.") from None

    metadata = Metadata(path, values)
    if (architecture := metadata.get("general.architecture", str)) != "mllama":
        raise metadata.error(f"the architecture is {architecture!r}, and only 'mllama' is supported")
    if "v.blk.0.attn_norm.weight" not in infos or "token_embd.weight" not in infos:
        raise metadata.error("this is part of a model. Only Ollama's one-file layout, text and vision, is supported")

    tensors = {}
    for name, info in infos.items():
        if info.qtype not in FORMATS:
            supported = ", ".join(qtype.name for qtype in FORMATS)
            raise metadata.error(f"{name} has the type {info.qtype.name}. Supported: {supported}")
        # One storage each: views of a shared one would look aliased to the compiler and to savers.
        flat = torch.frombuffer(data, dtype=torch.uint8, offset=info.offset, count=info.nbytes)
        tensors[name] = StoredTensor(flat, info.qtype, info.shape)
    return Checkpoint(metadata, _canonical(metadata, tensors))


def _read(path: Path, disable_mmap: bool) -> Buffer:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size and not disable_mmap:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        data = bytearray(size)
        file.readinto(data)
        return data


def _canonical(metadata: Metadata, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    global_gates = [name for name in stored if name.startswith("v.global.") and name.endswith("_gate")]
    raw_global_gates = bool(global_gates) and _look_raw(torch.cat([stored[n].floats().flatten() for n in global_gates]))
    # Ollama 0.7.0 wrote raw gates and left these rows as trained. Only later builds write the key.
    interleaved = not raw_global_gates or "tokenizer.ggml.eos_token_ids" in metadata.values

    raw_gates = [name for name in stored if name.endswith(("cross_attn_attn_gate", "cross_attn_mlp_gate"))]
    if raw_global_gates:
        raw_gates += global_gates

    tensors = {}
    for name, tensor in stored.items():
        if name in raw_gates:
            tensor = StoredTensor.of(tensor.floats().tanh())
        elif interleaved and name.endswith(("q_norm.weight", "k_norm.weight")) and tensor.shape[-1] % 2 == 0:
            # The converter reorders the rows of the projections, but not the norms that follow them.
            tensor = StoredTensor.of(tensor.floats().unflatten(-1, (2, -1)).mT.flatten(-2))
        elif name == "v.patch_embd.weight":
            tensor = StoredTensor(tensor.data, tensor.qtype, (tensor.shape[0], torch.Size(tensor.shape[1:]).numel()))
        tensors[name] = tensor
    return tensors


def _look_raw(gates: Tensor) -> bool:
    """Trained gates are 16-bit values of any size. After tanh they fill float32's fraction and are at most 1."""
    return bool((gates.abs() > 1).any() or (gates.view(torch.int32) & 0x1FFF == 0).all())
