import functools

import pytest

from support import downloads
from support.encoders import write_encoder


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`made(family)` is a tiny file, and transformers' dense model on the same weights."""

    @functools.cache
    def make(family):
        file = tmp_path_factory.mktemp(family) / "encoder.gguf"
        return file, write_encoder(file, family)

    return make


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    return tmp_path_factory.mktemp("converter")


@pytest.fixture(scope="session")
def convert(llama_cpp):
    return downloads.llama_cpp_converter(llama_cpp)
