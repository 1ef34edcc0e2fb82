import functools

import pytest

from support.encoders import write_encoder


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`made(family)` is a tiny file, and transformers' dense model on the same weights."""

    @functools.cache
    def make(family):
        file = tmp_path_factory.mktemp(family) / "encoder.gguf"
        return file, write_encoder(file, family)

    return make
