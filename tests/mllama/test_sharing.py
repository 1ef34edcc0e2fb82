"""One model under several pipelines, and under a subclass."""

import gc

import pytest

from mllama_gguf import MllamaModel, MllamaPipeline
from support import noise_for


def test_generate_passes_to_the_next_pipeline_once_the_first_is_gone(load):
    pipe = MllamaPipeline.from_pipe(load(), max_length=16)
    gc.collect()
    with pytest.raises(ValueError, match="max_length=16"):
        pipe.model.generate(**pipe.processor(text="a b c " * 16, return_tensors="pt"))


def test_a_subclass_sees_images_in_its_forward(load):
    class Watching(MllamaModel):
        def forward(self, *args, **keywords):
            seen.update(keywords)
            return super().forward(*args, **keywords)

    pipe, seen = load(), set()
    pipe.model.__class__ = Watching
    pipe("a", image=noise_for(1, 1), max_new_tokens=1)
    assert "pixel_values" in seen
