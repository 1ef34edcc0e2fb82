"""Runs a chat template as transformers does, within limits on its work and its output.

Jinja's sandbox keeps a template from Python's internals. It does not keep one from looping for hours or filling memory.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from mllama_gguf.errors import InputError

MAX_TEMPLATE_LENGTH = 1 << 18  # Llama 3.2's has 5,000 characters.
# Both grow with the input, since templates copy it, and Meta's loops over its characters.
MAX_STEPS, STEPS_PER_CHARACTER = 300_000, 16
MAX_SIZE, SIZE_PER_CHARACTER = 1 << 20, 8
MAX_SECONDS = 10  # CPU time is limited too, since one step may be a filter over a long range.

_CHARACTERS_PER_STEP, _ITEM_SIZE = 256, 32
_MAX_BITS = 1 << 12  # Of a product or a power.
_MAX_GROWTH = 1 << 28  # What one call may build before its result is measured.
# Filters and methods that repeat an argument for each item of their subject, and those that pad it to a size.
_REPEATING = {"expandtabs", "indent", "join", "tojson", "translate", "wordwrap"}
_PADDING = {"batch", "center", "ljust", "rjust", "round", "slice", "to_bytes", "zfill"}
_FORMATTING = {"format", "format_map"}
# A field whose width has seven digits or comes from an argument, in printf's style or in braces.
_WIDE_FIELD = re.compile(
    r"%(?:\(\w*+\))?[-#0 +]*+(?:\d{0,6}+\.)?(?:\d{7}|\*\.?\*?[a-z])|\{[^{}:\"']*+:[^{}]{0,8}(?:\d{7}|\{)"
)


class Refusal(InputError):
    """The template called `raise_exception`."""


class BudgetExceeded(Exception):
    """The template is past a limit."""


class _Budget:
    def __init__(self, given: int) -> None:
        self._max_steps, self._max_size = MAX_STEPS + STEPS_PER_CHARACTER * given, MAX_SIZE + SIZE_PER_CHARACTER * given
        self._steps, self._calls, self._deadline = 0, 0, time.thread_time() + MAX_SECONDS

    def spend(self, size: int) -> None:
        """For one step, which builds a value of `size`."""
        if size > self._max_size:
            raise BudgetExceeded(f"it writes more than the limit of {self._max_size:,} characters")
        self._steps += 1 + size // _CHARACTERS_PER_STEP
        if self._steps > self._max_steps:
            raise BudgetExceeded(f"it takes more than the limit of {self._max_steps:,} steps")
        self._calls += 1
        if self._calls % 16 == 0 and time.thread_time() > self._deadline:
            raise BudgetExceeded(f"it takes more than the limit of {MAX_SECONDS} s")

    def size(self, value: object) -> int:
        return _size(value, self._max_size)


_BUDGET = ContextVar[_Budget]("budget")


def _size(value: object, enough: float) -> int:
    """Roughly the characters that it would print as. Counting stops once it is past `enough`."""
    total, pending = 0, [value]
    while pending and total <= enough:
        value = pending.pop()
        if isinstance(value, str | bytes):
            total += len(value)
        elif isinstance(value, list | tuple | dict):
            total += _ITEM_SIZE * len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return total


@jinja2.pass_context  # So that Jinja never runs it while compiling.
def _measured(_: Context, value: object) -> object:
    budget = _BUDGET.get()
    budget.spend(budget.size(value))
    return value


@jinja2.pass_context
def _counted(_: Context, items: Iterable[object]) -> Iterator[object]:
    budget = _BUDGET.get()
    for item in items:
        budget.spend(0)
        yield item


class _Metering(NodeTransformer):
    """Passes each loop's items, and each value that a template builds or writes, through the budget."""

    _BUILDING = nodes.Add, nodes.Call, nodes.Concat, nodes.Dict, nodes.List, nodes.Mod, nodes.Tuple, nodes.Filter

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        call = getattr(node, "call", None)  # A `call` block needs its own to stay a call.
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.CallBlock):
            node.call = call  # type: ignore[assignment]
        elif isinstance(node, nodes.For):
            node.iter = self._through("_counted", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("_measured", child) for child in node.nodes]
        elif isinstance(node, self._BUILDING) and getattr(node, "ctx", "load") == "load":
            return self._through("_measured", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check_call(name: str, subject: object, arguments: Iterable[object]) -> None:
    """Refuse beforehand what would build a huge value at one stroke."""
    growth = 0
    if name in _FORMATTING and _WIDE_FIELD.search(str(subject)):
        growth = _MAX_GROWTH
    elif name == "replace":
        old, new, *_ = [*map(str, arguments), "", ""]
        growth = str(subject).count(old) * len(new)
    elif name in _REPEATING or name in _PADDING:
        sizes = (abs(each) if isinstance(each, int) else _size(each, _MAX_GROWTH) for each in arguments)
        growth = max(sizes, default=0) * (_size(subject, _MAX_GROWTH) if name in _REPEATING else _CHARACTERS_PER_STEP)
    if growth >= _MAX_GROWTH:
        raise BudgetExceeded(f"its {name} would write more than the limit of {MAX_SIZE:,} characters")


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = hasattr(function, "jinja_pass_arg")  # Then the subject comes second.

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, *rest = args[start:]
        subject = list(subject) if isinstance(subject, Iterator) else subject
        _check_call(name, subject, [*rest, *kwargs.values()])
        return function(*args[:start], subject, *rest, **kwargs)

    return checked


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        # Not optimized, or constant expressions would be worked out with no budget.
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False)
        self.filters |= {"tojson": _to_json, "_measured": _measured, "_counted": _counted}
        for name in (_REPEATING | _PADDING | _FORMATTING | {"replace"}) & self.filters.keys():
            self.filters[name] = _checked(name, self.filters[name])
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        del self.globals["lipsum"]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            _check_call(method.__name__, subject, [*args, *kwargs.values()])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if operator == "%":
            _check_call("format", left, ())
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise BudgetExceeded(f"it works out a number of more than {_MAX_BITS:,} bits")
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.spend(max(count, 0) * budget.size(repeated))
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise Refusal(f"The file's chat template refuses this conversation: {message!s:.1000}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and all but ASCII, which the model was not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise BudgetExceeded(f"it is longer than the limit of {MAX_TEMPLATE_LENGTH:,} characters")
        sandbox = _Sandbox()
        # transformers' `generation` block only marks the answers for training.
        tree = sandbox.parse(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source))
        tree = _Metering().visit(tree).set_environment(sandbox)
        self.variables = meta.find_undeclared_variables(tree)
        self._template = sandbox.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """It fails in any way that a program can."""
        budget = _Budget(_size(dict(variables), float("inf")))
        token = _BUDGET.set(budget)
        try:
            text = self._template.render(variables)
        finally:
            _BUDGET.reset(token)
        budget.spend(len(text))
        return text


compiled = functools.lru_cache(maxsize=8)(Template)
