import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import cpu_offload
from diffusers import DiffusionPipeline, ModelMixin

from mllama_gguf import MllamaPipeline
from support import noise_for, tiny
from support.engine import work_of

GREEDY = {"temperature": 0, "max_new_tokens": 8}
IMAGE = noise_for(1, 2)


def answer(pipe):
    return pipe("What?", IMAGE, **GREEDY).sequences


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_the_result(pipe):
    assert isinstance(pipe, DiffusionPipeline)
    assert isinstance(pipe.model, ModelMixin)
    result = pipe(["ab", "c"], raw=True, **GREEDY)
    assert list(result) == ["texts", "sequences", "finish_reasons", "stats"]
    assert result.finish_reasons == ["length", "length"]
    stats = result.stats
    assert (stats.prompt_tokens, stats["new_tokens"]) == (5, 16)
    assert stats.seconds_to_first_token > 0
    read = [pipe.model.output, pipe.model.output_norm, *pipe.model.blk[::2]]
    step_bytes = sum(parameter.nbytes for module in read for parameter in module.parameters())
    assert stats.bytes_per_second / stats.tokens_per_second == pytest.approx(step_bytes / 2)


def test_a_prompt_is_a_conversation_of_one_turn(pipe):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What?"}]
    raw = (
        "<|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
        "<|image|>What?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    want = pipe(raw, IMAGE, raw=True, **GREEDY).sequences
    assert pipe("What?", IMAGE, system="Be brief.", **GREEDY).sequences == want
    assert pipe(messages=messages, image=IMAGE, **GREEDY).sequences == want
    assert pipe(messages=[messages, messages], image=[IMAGE, IMAGE], **GREEDY).sequences == want * 2


def test_max_length_caps_prompt_plus_answer(load):
    pipe = load(max_length=10)
    result = pipe("abcdef", raw=True, temperature=0)
    assert (len(result.sequences[0]), result.finish_reasons) == (3, ["length"])
    with pytest.raises(ValueError, match=r"10 tokens.*max_length=10"):
        pipe.stream("abcdefghi", raw=True)


def test_sampling_follows_the_generator(pipe):
    options = {"temperature": 1.0, "top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "max_new_tokens": 8}
    solo = [pipe("What?", IMAGE, generator=seeded(seed), **options).sequences[0] for seed in (1, 2)]
    assert solo[0] != solo[1]
    assert pipe(["What?"] * 2, [IMAGE] * 2, generator=[seeded(1), seeded(2)], **options).sequences == solo


def test_a_stream_equals_the_call(pipe):
    want = pipe("What?", IMAGE, temperature=0, max_new_tokens=40)
    stream = pipe.stream("What?", IMAGE, temperature=0, max_new_tokens=40)
    pieces = [next(stream)]
    assert stream.result is None
    assert torch.is_grad_enabled()
    assert "".join([*pieces, *stream]) == want.texts[0]
    assert not list(stream)
    assert stream.result.sequences == want.sequences


def test_a_half_read_stream_neither_blocks_nor_is_disturbed(pipe):
    want = pipe("One", **GREEDY).texts[0], answer(pipe)
    stream = pipe.stream("One", **GREEDY)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(answer, pipe).result(timeout=60)
    assert (first + "".join(stream), other) == want


def test_closing_a_stream_stops_the_model(pipe):
    want = answer(pipe)
    with pipe.stream("What?", IMAGE, temperature=0) as stream:
        next(stream)
    with work_of(pipe) as calls:
        assert not list(stream)
        assert not calls
        assert answer(pipe) == want
        assert len(calls) == len(want[0])  # The closed stream left its image and prompt to reuse.


def test_autocast_around_a_call_changes_nothing(pipe):
    with torch.autocast("cpu", torch.bfloat16):
        got = answer(pipe)
    pipe.reset()
    assert got == answer(pipe)


def test_threads_each_get_their_answer(pipe):
    def ask(index):
        return pipe(f"Question {index}", noise_for(1, 1, index) if index % 2 else None, **GREEDY).sequences

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == [ask(index) for index in range(8)]


@pytest.mark.parametrize("clone", [copy.deepcopy, MllamaPipeline.from_pipe, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies(load, clone):
    pipe = load(tiny.Q4_K_M, max_length=99, dtype=torch.bfloat16)
    want = answer(pipe)
    other = clone(pipe)
    assert answer(other) == want
    assert (other.config.max_length, other.dtype, pipe.dtype) == (99, torch.bfloat16, torch.bfloat16)
    assert other.model.output.weight.dtype == torch.uint8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_to_dtype_equals_loading_in_it(load, dtype, logged):
    pipe = load(tiny.Q4_K_M)
    answer(pipe)
    address = pipe.model.output.weight.data_ptr()
    assert answer(pipe.to(dtype)) == answer(load(tiny.Q4_K_M, dtype=dtype))
    assert (pipe.dtype, pipe.model.output.weight.data_ptr()) == (dtype, address)
    assert not logged


def test_components_make_another_pipeline(pipe):
    assert pipe.components == {"model": pipe.model, "processor": pipe.processor}
    assert answer(MllamaPipeline(**pipe.components)) == answer(pipe)


def test_from_pipe_shares_a_compiled_model_and_takes_settings(pipe):
    pipe.model = torch.compile(pipe.model, backend="eager")
    other = MllamaPipeline.from_pipe(pipe, max_length=50)
    assert (other.model, other.config.max_length, pipe.config.max_length) == (pipe.model, 50, 8192)


def test_moving_frees_the_cache(pipe):
    answer(pipe)
    assert pipe.to("cpu")._engine.worker is not None
    assert pipe.to("meta")._engine.worker is None
    assert pipe.model.output.weight.is_meta


def test_the_progress_bar_counts_tokens_and_takes_settings(demo, capsys):
    demo.set_progress_bar_config(desc="Looking")
    count = max(map(len, demo(["What is in this image?", "What color is it?"], [IMAGE] * 2, temperature=0).sequences))
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("Looking: 100%")
    assert f" {count}/{count} " in last

    assert list(demo.stream("What is in this image?", IMAGE))
    demo.set_progress_bar_config(disable=True)
    demo("Hi", max_new_tokens=2)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kernels", ["torch", "auto"])
def test_sequential_offload(load, kernels):
    pipe = load(tiny.Q4_K_M, kernels=kernels, vision_precision="full")  # As an offloaded tower runs.
    want = answer(pipe)
    pipe.reset()
    cpu_offload(pipe.model, torch.device("cpu"), offload_buffers=True)
    assert pipe.model.output.weight.is_meta
    assert answer(pipe) == want


def test_a_batch_shares_one_image(pipe):
    with work_of(pipe) as calls:
        shared = pipe(["a", "b"], IMAGE, temperature=0, max_new_tokens=3)
    assert calls.count("image") == 1
    assert shared.sequences == pipe(["a", "b"], [IMAGE, IMAGE], temperature=0, max_new_tokens=3).sequences


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt": None}, ValueError, "either a prompt or messages"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, ValueError, "either a prompt or messages"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, TypeError, "messages="),
        ({"prompt": []}, ValueError, "1 to 256"),
        ({"prompt": ["a", "b"], "image": [IMAGE]}, ValueError, "2 entries"),
        ({"image": [IMAGE] * 65}, ValueError, "limit is 64"),
        ({"raw": True, "system": "Hi"}, ValueError, "raw=True"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"top_p": float("nan")}, ValueError, "top_p"),
        ({"top_k": 0.5}, ValueError, "top_k"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"stop": [""]}, ValueError, "stop"),
        ({"generator": [seeded(0)] * 2}, ValueError, "2 generators"),
        ({"generator": 1}, TypeError, "torch.Generator"),
        ({"temprature": 0}, TypeError, "temprature"),
    ],
)
def test_bad_arguments_are_named(pipe, options, error, message):
    with pytest.raises(error, match=message):
        pipe(**{"prompt": "Hi"} | options)


def test_a_stream_takes_one_prompt(pipe):
    with pytest.raises(ValueError, match="one prompt"):
        pipe.stream(["a", "b"])
