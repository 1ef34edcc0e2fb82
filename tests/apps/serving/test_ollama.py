"""The real `ollama` client."""

import base64
import io
import json
from unittest import mock

import jsonschema
import ollama
import pytest
from PIL import Image

from mllama_gguf.apps.serving.failures import log
from mllama_gguf.apps.serving.ollama_fields import Generate, _log_dropped
from mllama_gguf.pipeline import client_of
from support import llama, noise_for
from support.manual import ROOT, examples
from support.scenes import QUESTION, scene

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 12}


def test_the_manuals_example(knowing, monkeypatch, capsys):
    (example,) = examples(ROOT / "docs" / "serving.md")
    before, after = example.split(":8000")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(f"{before}:{knowing.port}{after}", {})
    assert "red circle" in capsys.readouterr().out


def test_chat(knowing):
    messages = [{"role": "user", "content": QUESTION, "images": [scene("green triangle")]}]
    reply = knowing.ollama.chat("llama3.2-vision", messages, options={"temperature": 0})
    assert (reply.message.content, reply.done, reply.done_reason) == ("A green triangle.", True, "stop")
    assert reply.total_duration > reply.prompt_eval_duration > 0 < reply.eval_duration

    *pieces, last = knowing.ollama.chat("llama3.2-vision", messages, options={"temperature": 0}, stream=True)
    assert [piece.message.content for piece in pieces] == ["A", " green", " triangle", "."]
    assert (last.done, last.message.content, last.eval_count) == (True, "", 5)
    assert not any(piece.done for piece in pieces)

    begun = [*messages, {"role": "assistant", "content": "A green"}]
    assert knowing.ollama.chat("m", begun, options={"temperature": 0}).message.content == " triangle."


def test_generate_streams_unless_told_not_to_and_takes_any_content_type(knowing):
    reply = knowing.http.post("/api/generate", content=json.dumps({"prompt": "Hi", "options": {"num_predict": 2}}))
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert json.loads(reply.text.splitlines()[-1])["done_reason"] == "length"


def test_generate_equals_the_pipeline(babbling, load):
    image, pipe = scene("red circle"), load()
    reply = babbling.ollama.generate("m", "<|image|>Hi", system="Be brief.", images=[image], options=GREEDY)
    assert reply.response == pipe("<|image|>Hi", image, system="Be brief.", temperature=0, max_new_tokens=12).texts[0]
    reply = babbling.ollama.generate("m", "So[img-0]Hi", raw=True, images=[image], options=GREEDY)
    assert reply.response == load()("So<|image|>Hi", image, raw=True, temperature=0, max_new_tokens=12).texts[0]
    assert reply.context is None


def test_a_context_continues_the_conversation(knowing):
    first = knowing.ollama.generate("m", "What color is it?", options=GREEDY)
    second = knowing.ollama.generate("m", QUESTION, images=[scene("red circle")], context=first.context, options=GREEDY)
    turns = [("user", "What color is it?"), ("assistant", first.response), ("user", QUESTION)]
    messages = [{"role": role, "content": content} for role, content in turns]
    want = knowing.pipe.processor.prompter.from_messages(messages, [scene("red circle")], None).ids
    assert second.context[: second.prompt_eval_count] == want


def test_formats(babbling):
    schema = {"type": "array", "items": {"enum": ["cat", "dog"]}, "minItems": 2, "maxItems": 2}
    jsonschema.validate(json.loads(babbling.ollama.chat("m", HI, format=schema).message.content), schema)
    assert babbling.ollama.generate("m", "Hi", format="json", options=GREEDY).response[:2] in ('{"', "{}")


def test_hints_and_empty_values_change_nothing(babbling):
    hints = {"num_ctx": 131072, "num_gpu": 0, "num_thread": 8, "mirostat": 0, "tfs_z": 1, "stop": [], "min_p": None}
    hinted = babbling.ollama.chat("m", HI, tools=[], format="", think=False, keep_alive="1h", options=GREEDY | hints)
    assert hinted.message == babbling.ollama.chat("m", HI, options=GREEDY).message


def test_an_answer_may_fill_the_context(start):
    with start(max_length=40, defaults={"temperature": 0, "system": "Hm."}) as server:
        reply = server.ollama.generate("m", "Hi")
        assert (reply.prompt_eval_count + reply.eval_count, reply.done_reason) == (40, "length")
        assert reply.response == server.pipe("Hi", system="Hm.", temperature=0).texts[0]


def test_the_repeat_penalty_has_a_window(babbling, load):
    def answer(last):
        return babbling.ollama.generate(
            "m", "Hi", options=GREEDY | {"repeat_penalty": 0.5, "repeat_last_n": last}
        ).response

    plain, penalized = (load()("Hi", temperature=0, max_new_tokens=12, repetition_penalty=x).texts[0] for x in (1, 0.5))
    assert answer(0) == plain != penalized == answer(-1)


def test_the_models_own_window_holds_unless_a_request_has_one(babbling):
    def answer(**options):
        return babbling.ollama.generate("m", "Hi", options=GREEDY | options).response

    with mock.patch.dict(client_of(babbling.pipe).defaults, penalty_window=0):
        assert answer() == answer(repeat_penalty=0.5) != answer(repeat_penalty=0.5, repeat_last_n=64)


def test_logprobs_and_cached_counts(knowing, demo):
    want = demo(QUESTION, scene("blue circle", 9), temperature=0, logprobs=2).logprobs[0][:-1]
    asking = {"images": [scene("blue circle", 9)], "options": GREEDY, "logprobs": True, "top_logprobs": 2}
    whole = knowing.ollama.generate("m", QUESTION, **asking).logprobs
    assert [(each.token, each.logprob) for each in whole] == [(each.text, each.logprob) for each in want]
    assert [top.logprob for top in whole[1].top_logprobs] == [logprob for _, logprob in want[1].top]
    pieces = knowing.ollama.generate("m", QUESTION, stream=True, **asking)
    assert [each for piece in pieces for each in piece.logprobs or []] == whole

    body = {"prompt": "Twice", "stream": False, "options": GREEDY}
    _, again = (knowing.http.post("/api/generate", json=body).json() for _ in range(2))
    assert (again["prompt_eval_cached_count"], "logprobs" in again) == (again["prompt_eval_count"] - 1, False)


def test_what_apps_ask_as_they_start(knowing, start):
    client = knowing.ollama
    assert [model.model for model in client.list().models] == ["demo:latest", "llama3.2-vision:latest"]
    assert client.ps().models[0].context_length == 256
    shown = client.show("llama3.2-vision")
    assert (shown.capabilities, shown.details.family) == (["completion", "vision", "tools"], "mllama")
    assert shown.modelinfo["mllama.vision.image_size"] == 56
    assert client.pull("llama3.2-vision").status == "success"
    assert client.generate("m").done_reason == "load"
    assert client.chat("m", keep_alive=0).done_reason == "unload"
    assert knowing.http.get("/api/version").json() == {"version": "0.20.7"}
    assert knowing.http.head("/").status_code == 200


@pytest.mark.parametrize("name", ["qwen2.5vl:7b", "llama3.2-vision:90b"])
def test_another_model_is_not_pulled_or_shown(knowing, name):
    for route in knowing.ollama.pull, knowing.ollama.show:
        with pytest.raises(ollama.ResponseError, match=r"not found.*demo:latest") as caught:
            route(name)
        assert caught.value.status_code == 404
    assert knowing.http.post("/api/pull", json={"name": name}).status_code == 404


def test_a_tiff_of_several_pages_is_refused(knowing):
    def answer(*more):
        first, *rest = (Image.open(io.BytesIO(scene(name))) for name in ("red circle", *more))
        first.save(tiff := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
        return knowing.ollama.generate("m", QUESTION, images=[tiff.getvalue()], options=GREEDY).response

    assert answer() == "A red circle."
    with pytest.raises(ollama.ResponseError, match=r"TIFF of 2 pages.*400"):
        answer("blue square")


def test_a_text_only_model(start, tmp_path):
    llama.make(tmp_path / "text.gguf")
    with start(tmp_path / "text.gguf") as server:
        assert server.ollama.show("text").capabilities == ["completion", "tools"]
        assert [model.model for model in server.ollama.list().models] == ["text:latest"]
        with pytest.raises(ollama.ResponseError, match="takes no images"):
            server.ollama.generate("m", "Hi", images=[scene("red circle")])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"options": {"temperature": -1}}, "options.temperature"),
        ({"think": True}, "think"),
        ({"width": 512}, "width"),
        ({"suffix": "end"}, "suffix"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"raw": True, "system": "Hm."}, "raw prompt"),
        ({"raw": True, "images": [scene("red circle")]}, "img-0"),
        ({"context": [-1]}, "vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(babbling, more, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        babbling.ollama.generate("m", "Hi", **more)
    assert caught.value.status_code == 400


def said(server, **body):
    reply = server.http.post("/api/chat", content=json.dumps({"stream": False, "options": GREEDY} | body))
    assert reply.status_code == 200, reply.text
    return reply.json()["message"]["content"], reply.json()["prompt_eval_count"]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def test_names_in_any_case(knowing):
    asked = {"Model": "m", "STREAM": False, "Options": {"temperature": 0}}
    images = [base64.b64encode(scene("red circle")).decode()]
    reply = knowing.http.post("/api/generate", json=asked | {"Prompt": QUESTION, "Images": images})
    assert reply.json()["response"] == "A red circle."
    messages = [{"Role": "User", "Content": QUESTION, "IMAGES": images}]
    assert (
        knowing.http.post("/api/chat", json=asked | {"Messages": messages}).json()["message"]["content"]
        == "A red circle."
    )


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"\ud83d\ude00 \uD83D\uDE00", "😀 😀"),
        (rb"\ud83d\ud83d\ude00\ude00", "\ufffd😀\ufffd"),
        (rb"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
        (b"\xf0\x9f \xff", "\ufffd \ufffd"),
        ("€".encode() * (1 << 19), "€" * (1 << 19)),
    ],
    ids=["pairs", "halves", "backslashes", "not UTF-8", "long"],
)
def test_only_what_is_not_unicode_is_replaced(written, read):
    assert Generate.parse(bytearray(b'{"prompt": "%s"}' % written)).prompt == read


def test_what_ollama_lets_pass(babbling):
    assert said(babbling, messages=[user("a\ud83d😀")]) == said(babbling, messages=[user("a\ufffd😀")])
    raw = json.dumps({"stream": False, "options": GREEDY, "messages": [user("a@")]}).encode().replace(b"@", b"\xff")
    reply = babbling.http.post("/api/chat", content=raw)
    assert reply.json()["message"]["content"] == said(babbling, messages=[user("a\ufffd")])[0]
    assert said(babbling, messages=[user("a"), user("b")]) == said(babbling, messages=[user("a\n\nb")])
    assert said(babbling, messages=HI, format={}) == said(babbling, messages=HI, format={"anyOf": [{}]})
    assert said(babbling, messages=HI, format={}) != said(babbling, messages=HI)

    def sampled(**options):
        return said(babbling, messages=HI, options={"seed": 3, "temperature": 2, "num_predict": 12} | options)

    assert sampled(top_p=7, min_p=-1) == sampled(top_p=1) != sampled(top_p=-1) == sampled(temperature=0)
    assert sampled(top_k=2.9, seed=3.5, num_predict=12.5) == sampled(top_k=2) != sampled(top_k=40)
    _log_dropped.cache_clear()
    with mock.patch.object(log, "warning") as warning:
        for _ in range(2):
            assert sampled(mirostat=2, tfs_z=0.5, typical_p=0.7) == sampled()
    assert [call.args[1] for call in warning.call_args_list] == ["mirostat", "tfs_z", "typical_p"]


def test_an_image_takes_the_place_of_its_mark(babbling, load):
    first, second = scene("red circle"), scene("blue square")
    parts = [{"type": "image", "image": second}, {"type": "text", "text": "So"}, {"type": "image", "image": first}]
    want = load()(messages=[user([*parts, {"type": "text", "text": "Hi"}])], temperature=0, max_new_tokens=12)
    reply = babbling.ollama.chat("m", [user("So[img]Hi", images=[first, second])], options=GREEDY)
    assert (reply.message.content, reply.prompt_eval_count) == (want.texts[0], want.stats.prompt_tokens)
    assert babbling.ollama.generate("m", "So[img]Hi", images=[first, second], options=GREEDY).response == want.texts[0]


def test_the_quantization_is_named_as_in_the_file(knowing, babbling):
    shown = [server.ollama.show("llama3.2-vision") for server in (knowing, babbling)]
    assert [each.details.quantization_level for each in shown] == ["Q4_K_M", "F16"]


def test_max_tiles_shrinks_a_clients_image(start):
    noise_for(2, 2).save(png := io.BytesIO(), "PNG")
    with start(loading={"max_tiles": 1}) as server:
        server.ollama.generate("m", "Hi", images=[png.getvalue()], options={"num_predict": 1})
        assert server.pipe._engine.worker.image_cache.pool.used == server.pipe.model.v.config.tile_tokens
