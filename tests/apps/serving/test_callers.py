"""No client learns of another's prompt from the caches."""

from unittest import mock

import httpx
import pytest

from support import tiny
from support.engine import work_of
from support.tools import WEATHER

SECRET = "My code is 4071. Keep it safe."


def ask(http, text, headers=None, **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields
    return http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]


def cached(*args, **fields):
    return ask(*args, **fields)["prompt_tokens_details"]["cached_tokens"]


def salt_of(server, path, body, headers=None, http=None):
    with mock.patch.object(server.pipe._engine, "add", wraps=server.pipe._engine.add) as add:
        (http or server.http).post(path, json=body, headers=headers).raise_for_status()
    return add.call_args.args[0][0].params.cache_salt


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/api/chat", {"messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": 1}}),
        ("/api/generate", {"prompt": "Hi", "options": {"num_predict": 1}}),
    ],
)
def test_callers_that_can_be_told_apart_have_their_own_salts(babbling, path, body):
    names = "user", "safety_identifier", "prompt_cache_key", "cache_salt"
    fields = [{}, *({name: "a"} for name in names), {"user": "b"}, {"user": "a", "cache_salt": "a"}]
    # The last two are what a proxy on this machine sends.
    headers = [("Authorization", "Bearer a"), ("Authorization", "Bearer b"), ("Origin", "http://localhost:3000")]
    headers += [("X-Forwarded-For", "127.0.0.2"), ("X-Forwarded-For", "127.0.0.3")]
    salts = [salt_of(babbling, path, body | more) for more in fields]
    salts += [salt_of(babbling, path, body, [header]) for header in headers]
    assert all(isinstance(salt, str) for salt in salts)
    assert len(set(salts)) == len(salts)
    with httpx.Client(base_url=babbling.http.base_url, trust_env=False) as reconnected:
        assert salt_of(babbling, path, body, {"X-Request-Id": "new"}, reconnected) == salts[0]


def test_the_cached_count_and_the_work_tell_nothing_of_a_secret(babbling):
    whole = ask(babbling.http, SECRET, user="victim")["prompt_tokens"]
    assert cached(babbling.http, SECRET, user="other") == 0
    assert cached(babbling.http, SECRET, user="victim") == whole - 1

    def seen(digit):
        with work_of(babbling.pipe) as calls:
            return cached(babbling.http, f"My code is {digit}#", user="victim"), tuple(calls)

    assert len(set(map(seen, "2468"))) == 1  # Even for a client that cannot be told from the victim.


def test_a_next_turn_costs_only_its_new_tokens(knowing):
    def reply(path, **body):
        return knowing.http.post(path, json={"stream": False, "options": {"temperature": 0}} | body).json()

    asked = {"role": "user", "content": "What color is it?"}
    first = reply("/api/chat", messages=[asked], user="chat")
    pairs = [(first, reply("/api/chat", messages=[asked, first["message"], asked], user="chat"))]
    first = reply("/api/generate", prompt=asked["content"], user="context")
    pairs += [(first, reply("/api/generate", prompt=asked["content"], context=first["context"], user="context"))]
    for first, second in pairs:
        assert second["prompt_eval_cached_count"] == first["prompt_eval_count"] + first["eval_count"] - 1


def test_one_at_a_time_anothers_prompt_does_not_decide_what_is_reused(start):
    with start(parallel=1) as server:

        def guess(prompt, secret):
            for tokens, user in (prompt, "other"), (secret, "victim"), (prompt, "other"):
                reply = server.http.post("/v1/completions", json={"prompt": tokens, "max_tokens": 1, "user": user})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert guess([5, 6, 7], secret=[5, 6]) == guess([8, 6, 7], secret=[5, 6])


def test_a_new_chat_finds_the_tools_cached_and_nothing_of_the_question(start):
    in_the_question = (
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "{{ tools | tojson if loop.first }}{{ m.content }}<|eot_id|>{% endfor %}<|start_header_id|>assistant"
    )
    with start(max_length=512) as server:
        server.pipe.processor.chat_template = in_the_question
        whole = ask(server.http, SECRET, tools=[WEATHER])["prompt_tokens"]
        counts = {cached(server.http, text, tools=[WEATHER]) for text in ("Hi", "My code is 4", "My code is 5")}
    assert counts == {whole - len(tiny.TOKENIZER.encode(f"{SECRET}<|eot_id|><|start_header_id|>assistant").ids)}
