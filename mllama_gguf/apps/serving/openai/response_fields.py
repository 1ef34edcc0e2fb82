"""The body of a request to the Responses API. Nothing is stored, so it holds the whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from mllama_gguf.apps.serving.failures import APIError
from mllama_gguf.apps.serving.fields import MAX_MESSAGES, Fields, List, TopLogprobs
from mllama_gguf.apps.serving.openai.common import Body, Conversation, Refusal, ResponseFormat
from mllama_gguf.apps.serving.requests import ChatMessage, ChatRequest, ImageSource

_STORED = "previous_response_id", "conversation", "prompt", "background"


class Text(BaseModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Image(BaseModel):
    type: Literal["input_image"]
    image_url: str


Content = str | List[Annotated[Text | Refusal | Image, Field(discriminator="type")]]


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Call(BaseModel):
    type: Literal["function_call"]
    id: str | None = Field(default=None, alias="call_id")
    name: str
    arguments: str


class CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content


class Reasoning(BaseModel):
    type: Literal["reasoning"]  # Another model's, which this one is not shown.


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


Item = Annotated[Message | Call | CallOutput | Reasoning, Field(discriminator="type"), BeforeValidator(_typed)]


class TextOptions(Fields):
    format: ResponseFormat = ResponseFormat(type="text")

    unsupported: ClassVar = {"verbosity": ("medium",)}


class ReasoningOptions(Fields):
    ignored = frozenset({"summary", "generate_summary", "context"})
    unsupported: ClassVar = {"effort": ("none",), "mode": ("standard",)}


class ResponseBody(Conversation):
    input: str | Annotated[List[Item], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: List[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0

    # The last two are for built-in tools, and for `background`.
    ignored = Body.ignored | {*_STORED, "stream_options", "storage_routing", "max_tool_calls", "background_options"}
    unsupported: ClassVar = {
        **Conversation.unsupported,
        **dict.fromkeys(["context_management", "previous_input_messages"], ()),
        **dict.fromkeys(["max_tokens", "max_completion_tokens", "response_format"], ()),  # Chat completions' names.
        "enable_response_messages": (0,),
        "n": (1,),
    }

    @classmethod
    def normalized(cls, given: dict[str, Any]) -> dict[str, Any]:
        if name := next((name for name in _STORED if given.get(name)), None):
            message = (
                f"{name} is not supported, since this server stores nothing. Send the whole conversation as input."
            )
            raise APIError(400, message, param=name, code="unsupported_parameter")
        return given

    def chat_request(self) -> ChatRequest:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        keywords = self.keywords(
            max_new_tokens=self.max_output_tokens,
            json_schema=self.text.format.wanted_schema(),
            logprobs=self.top_logprobs if wants_logprobs else None,
        )
        continuing, truncate = self.continue_final_message, self.truncation == "auto"
        return ChatRequest(self._messages(), keywords, self.caller(), continuing=continuing, truncate=truncate)

    def _messages(self) -> list[ChatMessage]:
        messages = [ChatMessage("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, ChatMessage("user", [self.input])]
        calls: list[Any] = []  # Those of the latest message.
        for item in self.input:
            if isinstance(item, Message):
                messages.append(ChatMessage(item.role, _parts(item.content), calls := []))
            elif isinstance(item, CallOutput):
                messages.append(ChatMessage("tool", _parts(item.output), call_id=item.call_id))
            elif isinstance(item, Call):
                if not messages or messages[-1].role != "assistant":
                    messages.append(ChatMessage("assistant", [], calls := []))
                calls.append(item.model_dump())
        return messages


def _parts(content: Content) -> list[str | ImageSource]:
    if isinstance(content, str):
        return [content]
    return [ImageSource(part.image_url) if isinstance(part, Image) else part.text for part in content]
