"""Changed copies of a GGUF file, written by the `gguf` package."""

import gguf
import numpy as np


def rewrite(source, out, keys=None, tensors=None):
    """`keys` and `tensors` replace or add entries, and None removes one.

    A tensor is an array, or a pair of packed bytes and their type.
    """
    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    values |= keys or {}
    writer = gguf.GGUFWriter(out, values.pop("general.architecture"))
    for name, value in values.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, entry in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | (tensors or {})).items():
        if entry is not None:
            data, qtype = entry if isinstance(entry, tuple) else (entry, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def arrays(source):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(source).tensors}
