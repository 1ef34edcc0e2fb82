import functools

import pytest
import torch

from support import diffusion, loose_files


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


@pytest.fixture(scope="session")
def _loose_files(tmp_path_factory):
    return functools.cache(lambda name: loose_files.make(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def loose(_loose_files, monkeypatch):
    """The files and the dense twin of one of `loose_files.CASES`."""
    loose_files.fit_pipelines(monkeypatch.setattr)
    return _loose_files
