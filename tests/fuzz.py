"""Coverage-guided fuzzing with `atheris`. It is no part of the test run: keep each finding as a test.

    PYTHONPATH=examples:tests python tests/fuzz.py header|model CORPUS_FOLDER -max_total_time=600

`header` feeds the parser alone. `model` puts the input in place of a real model's header, and loads that.
"""

import io
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import gguf
import numpy as np

with atheris.instrument_imports(include=["mllama_gguf"], enable_loader_override=False):
    from mllama_gguf import GGUFError, MllamaPipeline
    from mllama_gguf.loaders.header import read_header

from support.files import write

MODEL = Path(__file__).parent / "data" / "tiny-f16.gguf"
START = gguf.GGUFReader(MODEL).data_offset
WEIGHTS = MODEL.read_bytes()[START:]


def header(data):
    try:
        _, tensors = read_header(io.BytesIO(data))
    except GGUFError:
        return
    spans = sorted((info.offset, info.offset + info.nbytes) for info in tensors.values())
    assert all(24 < start < end <= len(data) for start, end in spans)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def model(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data + WEIGHTS)
        file.flush()
        try:
            MllamaPipeline.from_single_file(file.name, device="cpu")
        except GGUFError as error:
            assert file.name in str(error)


if __name__ == "__main__":
    target, corpus = {"header": header, "model": model}[sys.argv.pop(1)], Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    if target is header:
        keys = {"general.architecture": "mllama", "a": [1.5], "b": ["x", "é"], "c": True}
        tensors = {"t": np.ones((2, 3), np.float16), "u": (np.ones((1, 34), np.uint8), gguf.GGMLQuantizationType.Q8_0)}
        write(corpus / "seed", keys, tensors, alignment=8)
    else:
        (corpus / "seed").write_bytes(MODEL.read_bytes()[:START])
    warnings.simplefilter("ignore")
    atheris.Setup([*sys.argv, "-timeout=2", "-rss_limit_mb=1536"], target)
    atheris.Fuzz()
