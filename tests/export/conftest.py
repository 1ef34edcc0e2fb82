import pytest

from mllama_gguf import export_programs
from support import exports, tiny


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The tiny K-quant model, on the fast kernels. Copy it before changing it."""
    out = tmp_path_factory.mktemp("export")
    export_programs(tiny.Q4_K_M, out, prompt=exports.PROMPTS, image=exports.IMAGES, max_length=64)
    return out
