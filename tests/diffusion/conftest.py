import pytest
import torch

from support import diffusion


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return {name: diffusion.make(name, tmp_path_factory.mktemp(name)) for name in diffusion.MODELS}


@pytest.fixture
def stock(files):
    """Loads a model as diffusers does."""
    return lambda name, dtype=torch.float32: diffusion.load(name, files[name], dtype)
