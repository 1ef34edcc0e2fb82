"""A conversation that has outgrown the context loses its oldest turns."""

import ollama
import pytest

from support import tiny
from support.scenes import scene

OPTIONS = {"temperature": 0, "num_predict": 8}
SYSTEM = {"role": "system", "content": "Be brief."}


def turns(count, **more):
    """Each exchange is 60 tokens of the tiny model's 256."""
    pairs = [
        ({"role": "user", "content": f"{n:020}"} | more, {"role": "assistant", "content": "x" * 19})
        for n in range(count)
    ]
    return [message for pair in pairs for message in pair][:-1]


def chat(server, messages, **options):
    reply = server.ollama.chat("m", messages, options=OPTIONS | options)
    return reply.message.content, reply.prompt_eval_count


def test_the_system_message_and_the_latest_turns_stay(babbling):
    long = turns(40)
    assert (
        chat(babbling, [SYSTEM, *long]) == chat(babbling, [SYSTEM, *long[-7:]]) != chat(babbling, [SYSTEM, *long[-5:]])
    )
    assert chat(babbling, [SYSTEM, *long], num_predict=-1)[1] <= 256 - 64  # A quarter is left for the answer.

    items = {"model": "m", "temperature": 0, "max_output_tokens": 8, "input": [SYSTEM, *long], "truncation": "auto"}
    assert babbling.openai.responses.create(**items).output_text == chat(babbling, [SYSTEM, *long])[0]


def test_unless_truncate_is_false_or_the_last_turn_is_too_long(babbling):
    assert babbling.http.post("/api/chat", json={"messages": turns(40), "truncate": False}).status_code == 413
    assert babbling.http.post("/v1/chat/completions", json={"messages": turns(40)}).status_code == 413
    with pytest.raises(ollama.ResponseError, match="413"):
        chat(babbling, [*turns(2)[:2], {"role": "user", "content": "x" * 300}])


def test_a_loop_of_tool_calls_keeps_its_question_and_latest_results(babbling):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    loop = [message for n in range(12) for message in (called, {"role": "tool", "content": f"{n:020}"})]
    *earlier, question = turns(3)
    got = chat(babbling, [SYSTEM, *earlier, question, *loop])
    assert got == chat(babbling, [SYSTEM, question, *loop[-4:]]) != chat(babbling, [SYSTEM, question, *loop[-2:]])
    with pytest.raises(ollama.ResponseError, match="413"):
        chat(babbling, [question, *loop, called, {"role": "tool", "content": "x" * 300}])


def test_dropped_images_are_not_opened_and_do_not_count(babbling):
    messages = [{"role": "user", "content": "", "images": [b"not an image"]}, {"role": "assistant", "content": ""}]
    for seed in range(3):
        messages += [messages[0] | {"images": [scene("red circle", seed)]}, messages[1]]
    assert chat(babbling, messages[:-1]) == chat(babbling, messages[2:-1])


def test_a_context_loses_whole_turns(babbling):
    context, bos = None, tiny.TOKENIZER.token_to_id("<|begin_of_text|>")
    for number in range(8):
        context = babbling.ollama.generate("m", f"{number:030}", context=context, options=OPTIONS).context
    assert 150 < len(context) <= 257
    assert context[:2] == [bos, tiny.TOKENIZER.token_to_id("<|start_header_id|>")]


def test_the_turn_with_an_image_stays_if_the_tools_would_not_fit_without_it(babbling):
    shown = [{"role": "user", "content": "", "images": [scene("red circle", 0)]}, {"role": "assistant", "content": ""}]
    tools = [{"type": "function", "function": {"name": "f", "description": "x" * 300}}]
    messages = [*turns(5)[:-1], *shown, *[{"role": role, "content": ""} for role in ("user", "assistant") * 6][:-1]]
    reply = babbling.ollama.chat("m", messages, tools=tools, options=OPTIONS)
    assert (reply.message.content, reply.prompt_eval_count) == chat(babbling, messages)
