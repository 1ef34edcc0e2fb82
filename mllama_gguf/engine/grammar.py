"""Keeps an answer to a JSON schema, with llguidance."""

import copy
import json
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor

from mllama_gguf.engine.call_grammar import call_grammar
from mllama_gguf.engine.schemas import MAX_WIDTH, Schema, arguments_schema, prepared, with_tools
from mllama_gguf.errors import InputError
from mllama_gguf.processing.tokenizer import Tokenizer
from mllama_gguf.processing.tools import Tools

if TYPE_CHECKING:
    from llguidance import LLTokenizer

T = TypeVar("T")

# One line, spaced as `json.dumps` does. Free white space costs tokens, and a model can write it without end.
_SPELLING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, LLTokenizer]" = weakref.WeakKeyDictionary()
_FUEL_FOR_TOOLS = 1_000_000  # Any name may begin an answer, and 512 of them are past the default.
_STACK_BYTES = 1 << 26  # A schema at the limits takes over 5 MB, and a thread on Windows has 2 MB.
_STACK_SIZE = threading.Lock()


class JsonGuide:
    """Rules out the tokens that would break the schema, or with tools, that of a strict one. It follows one answer."""

    def __init__(self, schema: Schema | Tools, tokenizer: Tokenizer) -> None:
        from llguidance import LLMatcher, LLParserLimits

        grammar = _text_or_calls(schema, tokenizer) if isinstance(schema, Tools) else _grammar(schema)
        vocabulary = _vocabulary(tokenizer)
        limits = LLParserLimits(
            max_items_in_row=5 * MAX_WIDTH,  # Each optional property that may come next takes four items.
            step_max_items=100 * MAX_WIDTH,
            step_lexer_fuel=_FUEL_FOR_TOOLS if isinstance(schema, Tools) else None,
            verbose_errors=False,
        )
        self._matcher = _on_a_deep_stack(lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=limits))
        self._vocabulary, self._followed = vocabulary, list[int]()
        self._check()

    def fork(self) -> Self:
        """A copy for trying drafts on, so that none can change this one or bring it to a limit."""
        fork = copy.copy(self)
        vars(fork).update(_matcher=self._matcher.deep_copy(), _followed=list(self._followed))
        return fork

    def ruled_out(self, answer: list[int], vocabulary: int) -> Tensor:
        """bool `[vocabulary]`, for the token after `answer`."""
        self._follow(answer)
        allowed = self._matcher.compute_logit_bias()  # A byte for each token, 0 if it is ruled out.
        self._check()
        row = bytearray(allowed[:vocabulary].ljust(vocabulary, b"\0"))
        return torch.frombuffer(row, dtype=torch.uint8) == 0

    def forced(self, answer: list[int]) -> int | None:
        """The token after `answer`, if the schema leaves no choice."""
        self._follow(answer)
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def likely(self, answer: list[int]) -> int | None:
        """The first token of the text that is forced after `answer`. A longer one may be allowed too."""
        self._follow(answer)
        text = self._matcher.compute_ff_bytes()
        return next(iter(self._vocabulary.tokenize_bytes(text)), None) if text else None

    def allows(self, answer: list[int], token: int) -> bool:
        self._follow(answer)
        return self._matcher.validate_tokens([token]) == 1

    def _follow(self, answer: list[int]) -> None:
        """Roll back the tokens that `answer` does not have, and consume its new ones."""
        kept = min(len(self._followed), len(answer))
        while self._followed[:kept] != answer[:kept]:
            kept -= 1
        # Each record is written before its call, since Ctrl-C may strike as the call returns.
        if dropped := len(self._followed) - kept:
            del self._followed[kept:]
            self._matcher.rollback(dropped)
        self._followed += answer[kept:]
        self._matcher.consume_tokens(answer[kept:])
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unfit(self._matcher.get_error())


def guide_for(schema: Schema | None, tools: Tools | None, tokenizer: Tokenizer) -> JsonGuide | None:
    """None if the answer may be any text."""
    whole = with_tools(schema, tools) if tools else schema
    try:
        if whole is not None:
            return JsonGuide(whole, tokenizer)
        return JsonGuide(tools, tokenizer) if tools and tools.strict else None
    except InputError:
        if tools:
            _check_each(tools, sorted(tools.strict) if whole is None else tools.required or tools.functions)
        raise


def _check_each(tools: Tools, names: Iterable[str]) -> None:
    """llguidance does not say where in a schema its error lies."""
    for name in names:
        try:
            check_schema(with_tools(None, Tools(tools.functions, [name])) or {})
        except InputError as error:
            raise type(error)(f"{error} It is that of the tool {name!r:.80}.") from None


def check_schema(schema: Schema) -> None:
    """What can be known without a model."""
    from llguidance import LLMatcher

    grammar = _grammar(schema)
    failed, messages = _on_a_deep_stack(lambda: LLMatcher.validate_grammar_with_warnings(grammar))
    if failed:
        raise _unfit(messages[0])


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses for each level and each property, and a stack that overflows ends the process."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                running = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return running.result()


def _unfit(message: str) -> InputError:
    first, *rest = message.splitlines()
    if "coerce_one_of" in message:
        first = "the choices of its oneOf may overlap. Use anyOf"
    elif "regex parse error" in first and len(rest) > 2:
        first = f"its pattern {rest[0].strip():.80} is not supported: {rest[2].removeprefix('error: ')}"
    return InputError(f"The JSON schema cannot be followed: {first.rstrip('.'):.300}.")


def _grammar(schema: Schema) -> str:
    from llguidance import LLMatcher

    text = prepared(schema)
    try:
        return LLMatcher.grammar_from_json_schema(text, defaults=_SPELLING)
    except ValueError as error:
        raise InputError(f"The JSON schema cannot be read: {error!s:.300}.") from None


def _text_or_calls(tools: Tools, tokenizer: Tokenizer) -> str:
    prepared(with_tools(None, Tools(tools.functions, sorted(tools.strict))) or {})  # The limits hold for all together.
    schemas: dict[str, Schema] = {"loose": {"type": "object"}}
    for index, (name, function) in enumerate(tools.functions.items()):
        if name in tools.strict:
            schemas[f"tool{index}"] = arguments_schema(function)
    named = [json.loads(_grammar(schema))["grammars"][0] | {"name": name} for name, schema in schemas.items()]
    return json.dumps({"grammars": [{"name": "answer", "lark_grammar": call_grammar(tools, tokenizer)}, *named]})


def _vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer

    if not tokenizer.stop_ids:
        raise InputError(f"{tokenizer.path} names no token that ends an answer, which a JSON schema needs.")
    if tokenizer not in _VOCABULARIES:
        # As JSON, not as a callback, in which Ctrl-C would become a panic.
        stops, slices = sorted(tokenizer.stop_ids), LLTokenizer.json_slices()
        _VOCABULARIES[tokenizer] = LLTokenizer(tokenizer.for_grammars(), eos_token=stops, slices=slices)
    return _VOCABULARIES[tokenizer]
