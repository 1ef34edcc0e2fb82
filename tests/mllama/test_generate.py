"""The same calls of `generate` on our model and on transformers'."""

import copy
import gc
import threading
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

from mllama_gguf import MllamaModel, MllamaPipeline
from mllama_gguf.engine.budgets import Budgets
from mllama_gguf.engine.params import SamplingParams
from mllama_gguf.engine.pool import Budget
from mllama_gguf.engine.speculation.planner import Planner
from mllama_gguf.engine.speculation.speculator import Speculator
from support import llama, noise_for, only, tiny
from support.engine import work_of

BOS = "<|begin_of_text|>"
TEXTS = [f"{BOS}<|image|>Hi", f"{BOS}One: <|image|>Two: <|image|>Which?"]
IMAGES = [[noise_for(1, 2)], [noise_for(2, 1), noise_for(1, 1)]]
GREEDY = {"do_sample": False, "max_new_tokens": 6}
METAS = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


@pytest.fixture(scope="module")
def oracle():
    model = tiny.oracle(tiny.F16)
    model.generation_config.update(**METAS)
    return model


def inputs_of(processor, rows=2):
    return processor(IMAGES[:rows], TEXTS[:rows], add_special_tokens=False, padding=True, return_tensors="pt")


def seeded(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **{"max_new_tokens": 6} | options)


def by_row(input_ids, scores):
    """It needs the whole batch, in its order and with its padding."""
    return scores + torch.arange(scores.numel()).view_as(scores).mul(input_ids.shape[1]).sin()


def first_row_ends_early(input_ids, scores):
    return (torch.arange(len(input_ids)) == 0) & (len(scores) == 2)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": False},
        {"temperature": 1.5, "top_p": None, "top_k": None},
        {"temperature": 2.0, "top_p": 0.8, "top_k": 20, "min_p": 0.3},
        {"num_return_sequences": 3},
        {"logits_processor": [by_row, transformers.SuppressTokensLogitsProcessor([7, 9])]},
        {"stopping_criteria": transformers.StoppingCriteriaList([first_row_ends_early])},
        {"eos_token_id": list(range(90)), "pad_token_id": 200},
        {"eos_token_id": list(range(200)), "min_new_tokens": 3},
        {"eos_token_id": list(range(200)), "min_length": 22, "labels": torch.zeros(1)},
        {"max_new_tokens": None, "max_length": 24, "use_cache": True, "num_beams": 1},
    ],
    ids=lambda options: " ".join(options),
)
def test_ids_scores_and_logits(pipe, oracle, options, rows):
    options = options | dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True)
    inputs = inputs_of(tiny.oracle_processor(), rows)
    want, got = seeded(oracle, inputs, **options), seeded(pipe.model, inputs_of(pipe.processor, rows), **options)
    assert got.sequences.tolist() == want.sequences.tolist()
    pad = options.get("pad_token_id", pipe.processor.tokenizer.pad_token_id)
    running = want.sequences[:, inputs.input_ids.shape[1] :] != pad
    for name in "scores", "logits":
        torch.testing.assert_close(*(torch.stack(each[name], 1)[running] for each in (got, want)), atol=1e-4, rtol=0)


def test_their_inputs_and_configuration_and_padding_on_the_right(pipe, oracle):
    inputs = inputs_of(tiny.oracle_processor())
    config = transformers.GenerationConfig(max_new_tokens=4, temperature=1.3, do_sample=True)
    want = seeded(oracle, inputs, generation_config=config, max_new_tokens=5)
    assert torch.equal(seeded(pipe.model, inputs, generation_config=config, max_new_tokens=5), want)
    pipe.processor.tokenizer.padding_side, pipe.model.generation_config.temperature = "right", 1.3
    assert torch.equal(seeded(pipe.model, inputs_of(pipe.processor), max_new_tokens=5)[:, -5:], want[:, -5:])


def test_a_configuration_by_position_and_an_update_of_the_models(pipe, oracle):
    ids, config = pipe.processor("Hi").input_ids, transformers.GenerationConfig(**GREEDY)
    assert torch.equal(pipe.model.generate(ids, config), want := oracle.generate(ids, config))
    pipe.model.generation_config.update(**GREEDY)
    assert torch.equal(pipe.model.generate(ids), want)
    pipe.model.generation_config.update(num_beams=2)
    with pytest.raises(ValueError, match="num_beams=2"):
        pipe.model.generate(ids)


@pytest.mark.parametrize(
    "stored",
    [
        {"top_k": 1},
        {"temperature": 0, "repetition_penalty": 0.2},
        {"temperature": 0, "presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"temperature": 0, "stop": list("abcdefghijklmnopqrstuvwxyz"), "system": "Be brief."},
    ],
    ids=" ".join,
)
def test_the_stored_defaults_apply_as_in_the_pipeline(pipe, stored):
    pipe = MllamaPipeline(copy.deepcopy(pipe.model), pipe.processor, defaults=stored | {"max_new_tokens": 12})
    ids = pipe.processor("Hi").input_ids
    assert pipe.model.generate(ids)[:, ids.shape[1] :].tolist() == pipe("Hi", raw=True).sequences


def test_every_loader_gives_the_model_its_defaults(load, tmp_path):
    llama.make(path := tmp_path / "llama.gguf", {"general.sampling.top_k": 3})
    assert MllamaModel.from_single_file(path, device="cpu").generation_config.top_k == 3
    pipe = load(path)
    assert pipe.model.generation_config.top_k == 3
    pipe.register_to_config(defaults={"top_k": 5})
    pipe.save_pretrained(tmp_path / "saved")
    assert MllamaPipeline.from_pretrained(tmp_path / "saved", device="cpu").model.generation_config.top_k == 5


@pytest.mark.parametrize("options", [{"do_sample": True}, {"temperature": 1.5}])
def test_a_keyword_overrides_a_stored_greedy_search(pipe, oracle, options):
    pipe.model.defaults, inputs = {"temperature": 0}, pipe.processor("Hi")
    assert torch.equal(seeded(pipe.model, inputs, **options), seeded(oracle, inputs, **options))


def test_the_mask_is_inferred_from_the_padding(pipe, oracle):
    ids = pipe.processor(["Hi", "A longer one"]).input_ids
    assert torch.equal(pipe.model.generate(ids, **GREEDY), oracle.generate(ids, **GREEDY))


def test_a_text_only_model_with_no_pipeline(tmp_path):
    oracle, ids = llama.make(tmp_path / "llama.gguf"), torch.tensor([llama.TOKENIZER.encode(llama.TEXT).ids])
    model = MllamaModel.from_single_file(tmp_path / "llama.gguf", device="cpu", kernels="torch")
    options = GREEDY | {"repetition_penalty": 1.5, "max_new_tokens": 12}
    assert torch.equal(model.generate(ids, **options), oracle.generate(ids, **options))


def test_the_model_cards_example(demo, capsys):
    model, processor, image = demo.model, demo.processor, "examples/red-circle.png"
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is in this image?"}]}]
    input_text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(image, input_text, add_special_tokens=False, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=30)
    assert processor.decode(output[0]) == f"{input_text}A red circle.<|eot_id|>"

    model.generate(**inputs, streamer=transformers.TextStreamer(processor.tokenizer, skip_prompt=True))
    assert capsys.readouterr().out == "A red circle.<|eot_id|>\n"
    streamer = transformers.TextIteratorStreamer(processor, skip_prompt=True, skip_special_tokens=True, timeout=60)
    threading.Thread(target=model.generate, kwargs=dict(inputs, streamer=streamer, stop_strings="red")).start()
    assert "".join(streamer) == "A red"


def test_it_shares_the_pipelines_caches_but_does_not_keep_them_alive(pipe):
    pipe = copy.deepcopy(pipe)
    inputs, model = inputs_of(pipe.processor, 1), pipe.model
    with work_of(pipe) as calls:
        want = model.generate(**inputs, num_return_sequences=2, max_new_tokens=2, top_k=1)
        assert calls == ["image", 4, 1, 2]
        model.generate(**inputs, max_new_tokens=1)
        assert calls[4:] == [1]
    engine = weakref.ref(pipe._engine)
    del pipe
    gc.collect()
    assert engine() is None
    assert torch.equal(model.generate(**inputs, num_return_sequences=2, max_new_tokens=2, top_k=1), want)


def test_speculation_saves_steps_and_changes_no_token(load, monkeypatch):
    def repeat(input_ids, scores):
        return only(65 + input_ids.shape[1] % 5, scores)

    def plan(planner, requests, *_):
        return {each: [65 + (each.length + step) % 5 for step in range(3)] for each in requests}

    results = []
    monkeypatch.setattr(Planner, "plan", plan)
    monkeypatch.setattr(Speculator, "record", lambda *_: None)
    for pipe in load(draft=False), load(draft="lookup"):
        options = {"logits_processor": [repeat], "return_dict_in_generate": True, "output_logits": True}
        with work_of(pipe) as calls:
            results.append((pipe.model.generate(**pipe.processor("Yes"), max_new_tokens=9, **options), len(calls)))
    (plain, plain_steps), (drafted, steps) = results
    assert (plain_steps, steps) == (9, 3)
    assert torch.equal(torch.stack(plain.logits), torch.stack(drafted.logits))


def test_a_batch_past_the_budgets_computes_nothing_twice(pipe, monkeypatch):
    inputs, real = inputs_of(pipe.processor), Budgets.of
    with work_of(pipe) as roomy:
        want = pipe.model.generate(**inputs, **GREEDY)
    pipe.reset()
    monkeypatch.setattr(Budgets, "of", lambda *args: replace(real(*args), text=Budget(4, 4), images=Budget(1, 1)))
    with work_of(pipe) as tight:
        assert torch.equal(pipe.model.generate(**inputs, **GREEDY), want)
    assert tight == roomy

    def asks(input_ids, scores):  # This call takes the batch's memory.
        return not pipe("Hello", max_new_tokens=1).texts

    assert torch.equal(pipe.model.generate(**inputs, **GREEDY, stopping_criteria=[asks]), want)


def test_a_change_of_the_weights_or_an_error_ends_it_cleanly(pipe):
    inputs = inputs_of(pipe.processor)
    want = pipe.model.generate(**inputs, **GREEDY)
    with pytest.raises(ZeroDivisionError):
        pipe.model.generate(**inputs, stopping_criteria=[lambda *_: 1 / 0])
    with pytest.raises(RuntimeError, match="changed during this answer"):
        pipe.model.generate(**inputs, stopping_criteria=[lambda *_: pipe.model.output_norm.weight.mul_(1) is None])
    assert torch.equal(pipe.model.generate(**inputs, **GREEDY), want)
    assert not pipe._engine.worker.kv_cache.in_use


def test_the_pipelines_max_length(load):
    pipe = load(max_length=6)
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(2):
            assert pipe.model.generate(**pipe.processor("Hi"), eos_token_id=None).shape == (1, 6)
    assert ["max_length=6" in str(each.message) for each in seen] == [True, True]


def test_an_end_that_nobody_chose_is_reported(pipe, monkeypatch):
    parse, inputs = SamplingParams.parse, pipe.processor("Hi")
    monkeypatch.setattr(SamplingParams, "parse", lambda stored, given: parse({"max_new_tokens": 2} | stored, given))
    with pytest.warns(UserWarning, match="default of 2 tokens"):
        pipe.model.generate(**inputs, eos_token_id=None)
    with warnings.catch_warnings(action="error"):
        pipe.model.generate(**inputs, eos_token_id=None, max_new_tokens=2)


def test_offloaded(load, pipe):
    model = (spread := load(device=None, device_map={"v": "disk", "": "cpu"}, kernels="torch")).model
    inputs = inputs_of(spread.processor).to(model.device)
    assert torch.equal(model.generate(**inputs, **GREEDY), want := pipe.model.generate(**inputs, **GREEDY))
    pipe.enable_sequential_cpu_offload(device="cpu")
    assert torch.equal(pipe.model.generate(**inputs.to(pipe.model.device), **GREEDY), want)


def test_a_mask_of_its_own_is_refused(pipe):
    inputs = inputs_of(pipe.processor)
    inputs.cross_attention_mask[:, -1] = 0
    with pytest.raises(ValueError, match="other than the processor's"):
        pipe.model.generate(**inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4}, "num_beams=4. There is no beam search"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "num_beams=2"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3.*logits_processor"),
        ({"bad_words_ids": [[1]]}, "bad_words_ids"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"num_return_sequences": 2, "do_sample": False}, "needs do_sample"),
        ({"num_return_sequences": 200}, "at most 256"),
        ({"max_length": 3}, "no room"),
        ({"top_p": 2}, "top_p"),
        ({"eos_token_id": "<|eot_id|>"}, "must be token ids"),
        ({"input_ids": [[1, 2]]}, "must be a tensor"),
        ({"input_ids": torch.tensor([[1, -100]])}, "outside the vocabulary"),
        ({"pixel_values": None}, r"1 <\|image\|> tokens, but 0 images"),
        ({"pixel_values": torch.zeros(2, 3, 56, 56)}, "must have the shape"),
        ({"aspect_ratio_ids": torch.ones(2, 2, dtype=torch.long)}, "does not fit"),
        ({"cross_attention_mask": torch.ones(2, 5, 2, 3)}, "not as long"),
        ({"logits_processor": [lambda _, scores: scores - torch.inf]}, "no token"),
    ],
)
def test_what_cannot_be_honoured_is_named(pipe, options, message):
    streamer = transformers.TextIteratorStreamer(pipe.processor.tokenizer, timeout=1)
    with pytest.raises(ValueError, match=message):
        pipe.model.generate(**inputs_of(pipe.processor) | options)
    with pytest.raises(ValueError, match=r"num_beams"):
        pipe.model.generate(**pipe.processor("Hi"), num_beams=2, streamer=streamer)
    assert not "".join(streamer)
