import shutil

import pytest

from support import tiny
from toy.reference import save_checkpoint


@pytest.fixture(scope="session")
def _checkpoints(tmp_path_factory):
    folders = {file: tmp_path_factory.mktemp("hf") for file in tiny.CONFIGS}
    for file, folder in folders.items():
        save_checkpoint(tiny.seeded_model(file), tiny.CONFIGS[file], tiny.TOKENIZER, folder)
    return folders


@pytest.fixture
def hf(_checkpoints, tmp_path):
    """The checkpoint that Ollama made the tiny F16 file from. A test may change it."""
    return shutil.copytree(_checkpoints[tiny.F16], tmp_path / "hf")


@pytest.fixture
def wide(_checkpoints):
    """One whose rows the K-quants divide."""
    return _checkpoints[tiny.Q4_K_M]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "model.gguf"
