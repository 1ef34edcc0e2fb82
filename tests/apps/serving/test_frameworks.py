"""LangChain and instructor complete a tool call and its follow-up turn."""

import huggingface_hub
import pydantic
import pytest

from mllama_gguf import convert_checkpoint
from support.tools import CALL, WEATHER, call_then_report, scripted

instructor = pytest.importorskip("instructor")  # The tests under Wine have none of these.
langchain_ollama, langchain_openai = map(pytest.importorskip, ["langchain_ollama", "langchain_openai"])


class weather(pydantic.BaseModel):
    """Today's weather in a city."""

    city: str = pydantic.Field(max_length=20)


@pytest.fixture(autouse=True)
def on_this_machine(monkeypatch):
    for name, value in {"LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def calling(start):
    with start(defaults={"logits_processor": [scripted(call_then_report)]}, max_length=2048) as server:
        yield server


def chat_model(kind, server):
    url = f"http://127.0.0.1:{server.port}"
    if kind == "ollama":
        return langchain_ollama.ChatOllama(model="llama3.2-vision", base_url=url, validate_model_on_init=True)
    options = {"use_responses_api": kind == "responses", "temperature": 0, "max_tokens": 100}
    return langchain_openai.ChatOpenAI(model="m", base_url=f"{url}/v1", api_key="none", **options)


def follow_up(model, question, called, result):
    return model.invoke(
        [("user", question), called, {"role": "tool", "content": result, "tool_call_id": called.tool_calls[0]["id"]}]
    )


@pytest.mark.parametrize("kind", ["ollama", "openai", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_langchain(calling, kind, stream):
    model = chat_model(kind, calling).bind_tools([weather])
    first, *rest = model.stream("Weather?") if stream else [model.invoke("Weather?")]
    called = sum(rest, first)
    assert [(call["name"], call["args"]) for call in called.tool_calls] == [("weather", {"city": "Zürich"})]
    assert follow_up(model, "Weather?", called, "warm").text == "It is warm."


def test_instructor_asks_again_after_a_call_that_it_rejects(start):
    def reply(prompt):
        return CALL.replace("Zürich", "Bern") if "Try again" in prompt.partition("ipython<|")[2] else CALL

    seen = []

    class Checked(weather):
        model_config = pydantic.ConfigDict(title="weather")

        @pydantic.field_validator("city")
        @classmethod
        def once_wrong(cls, city):
            seen.append(city)
            if len(seen) == 1:
                raise ValueError("Try again")
            return city

    with start(defaults={"logits_processor": [scripted(reply)]}, max_length=2048) as server:
        asked = {"model": "m", "messages": [{"role": "user", "content": "Weather?"}], "max_retries": 2}
        assert instructor.from_openai(server.openai).create(response_model=Checked, **asked).city == "Bern"
    assert seen == ["Zürich", "Bern"]


@pytest.mark.slow
def test_forced_calls_of_a_trained_model(start, tmp_path):
    try:
        folder = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded here: {error}")
    question = "What is the weather in Paris?"
    with start(convert_checkpoint(folder, tmp_path / "smol.gguf", type="F16"), max_length=1024) as server:
        asked = {"model": "m", "messages": [{"role": "user", "content": question}], "temperature": 0}
        assert instructor.from_openai(server.openai).create(response_model=weather, **asked).city == "Paris"
        for kind in "openai", "responses":
            model = chat_model(kind, server)
            called = model.bind_tools([WEATHER], tool_choice="weather").invoke(question)
            assert called.tool_calls[0]["args"] == {"city": "Paris"}
            answer = follow_up(model, question, called, "It is 17 degrees in Paris.")
            assert ("Paris" in answer.text, answer.tool_calls) == (True, [])
