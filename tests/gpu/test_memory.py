"""What the weights take from a GPU, and how it is noticed that one is full."""

from unittest import mock

import pytest
import torch

from mllama_gguf.mllama.network import Mllama
from mllama_gguf.packing.memory import free_bytes, reserved_bytes
from support import logits_of_each_step, relative_error

MIB = 1 << 20
# In MiB: a tensor's size, how many of them, and the segments that they fill. The larger four are the 11B's matrices.
FILLED = [(0.875, 4, 4), (2.25, 8, 20), (9, 4, 40), (12.5, 2, 28), (31.5, 2, 64)]


@pytest.mark.parametrize(("size", "count", "segments"), FILLED)
def test_the_allocators_rounding(size, count, segments):
    assert count * reserved_bytes(int(size * MIB)) == segments * MIB
    if torch.cuda.is_available():
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            held = [torch.empty(int(size * MIB), dtype=torch.uint8, device="cuda") for _ in range(count)]
        assert sum(segment["total_size"] for segment in pool.snapshot()) == segments * MIB
        del held


def test_gaps_between_the_weights_are_not_free():
    stats = {"reserved_bytes.all.current": 40, "allocated_bytes.all.current": 18, "inactive_split_bytes.all.current": 2}
    if torch.cuda.is_available():
        torch.cuda.init()
        assert stats.keys() <= torch.cuda.memory_stats().keys()
    with mock.patch.multiple(torch.cuda, mem_get_info=lambda _: (100, 200), memory_stats=lambda _: stats):
        assert free_bytes(torch.device("cuda")) == 120


def test_a_long_prompt_is_prefilled_in_long_chunks(pipe, load_for_gpu):
    want, pipe = logits_of_each_step(pipe, "x" * 2100, None), load_for_gpu()
    with mock.patch.object(Mllama, "decoder", autospec=True, side_effect=Mllama.decoder) as decoder:
        assert relative_error(logits_of_each_step(pipe, "x" * 2100, None).cpu(), want) < 5e-5
    assert decoder.call_args_list[0].args[1].ids.shape == (1, 2048)
