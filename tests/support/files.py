"""GGUF files for tests, written by the `gguf` package."""

import functools
import re

import gguf
import numpy as np

from mllama_gguf.quant.ggml_types import BLOCK_SIZES, ExtraType


@functools.cache
def contents(source):
    reader = gguf.GGUFReader(source)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def arrays(source):
    return {name: data.copy() for name, (data, _) in contents(source)[1].items()}


def write(out, keys, tensors, alignment=32, **options):
    """A tensor is an array, or a pair of packed bytes and their type. An entry of None is left out."""
    writer = gguf.GGUFWriter(out, keys["general.architecture"], **options)
    if alignment != 32:
        writer.data_alignment = alignment  # Its own method refuses what is not a power of 2.
        writer.add_uint32("general.alignment", alignment)
    for name, value in keys.items():
        if value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, entry in tensors.items():
        if entry is not None:
            data, qtype = entry if isinstance(entry, tuple) else (entry, None)
            shape = None
            if isinstance(qtype, ExtraType):  # From uint8, the writer would look for the shape in its own table.
                weights, size = BLOCK_SIZES[qtype]
                data, shape = data.view(np.int8), (*data.shape[:-1], data.shape[-1] // size * weights)
            writer.add_tensor(name, np.ascontiguousarray(data), shape, qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def rewrite(source, out, keys=None, tensors=None, **options):
    """A copy in which `keys` and `tensors` replace, add or remove entries."""
    old_keys, old_tensors = contents(source)
    return write(out, old_keys | (keys or {}), old_tensors | (tensors or {}), **options)


def _is_vision(name):
    return name.startswith(("v.", "mm.", "mllama.vision."))


def text_half(source, out, keys=None, tensors=None, **options):
    """The text file of the two-file layout."""
    old_keys, old_tensors = ({n: v for n, v in part.items() if not _is_vision(n)} for part in contents(source))
    old_keys |= {"tokenizer.ggml.eos_token_ids": None, "tokenizer.ggml.pre": "smaug-bpe"}
    return write(out, old_keys | (keys or {}), old_tensors | (tensors or {}), **options)


def projector_half(source, out, keys=None, tensors=None):
    """Its projector, under the names that Ollama 0.6 reads."""
    old = {"attn_norm": "ln1", "ffn_norm": "ln2", "attn_output": "attn_out", "ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    old_keys, old_tensors = ({n: v for n, v in part.items() if _is_vision(n)} for part in contents(source))
    old_keys |= {"general.architecture": "mllama", "general.type": "projector", "mllama.vision.num_channels": None}
    renamed = {re.sub("|".join(old), lambda match: old[match[0]], name): entry for name, entry in old_tensors.items()}
    return write(out, old_keys | (keys or {}), renamed | (tensors or {}))
