"""The grammar of an answer that may be any text, but whose tool calls follow their schemas once they have begun.

A lazy lexeme wins as soon as it matches, so the opening of a call ends the choice of text. The forms are those that
`processing/calls.py` reads.
"""

import json
from collections import defaultdict
from collections.abc import Iterable

from mllama_gguf.processing.calls import MAX_SEPARATORS, SEPARATOR, takes_programs
from mllama_gguf.processing.tokenizer import PYTHON_TAG, Tokenizer
from mllama_gguf.processing.tools import Tools

# Within a call white space is limited, or a model that would rather write text could write it without end.
_COMMON = r"""
TEXT: /(?s:.+)/
SPACE: /[ \t\r\n]*/
GAP: /[ \t\r\n]{0,32}/
OBJECT: "{" SPACE ("\"type\"" SPACE ":" SPACE "\"function\"" SPACE "," SPACE)?
FLAT: SEPARATORS? OBJECT
NESTED: FLAT "\"function\"" SPACE ":" SPACE OBJECT
NAME: /"(name|function)"/ SPACE ":" SPACE "\""
ARGUMENTS: /"(parameters|arguments)"/ SPACE ":"
THEN_NAME: "," GAP "\"name\": \""
THEN_ARGUMENTS: "," GAP /"(parameters|arguments)": ?/
CLOSE: GAP "}"
FLAT_PYTHON: /([^()"']|"([^"\\]|\\.)*"|'([^'\\]|\\.)*')*/
KEYWORDS: FLAT_PYTHON ("(" FLAT_PYTHON ")" FLAT_PYTHON)* ")"

text_and_function[lazy]: TEXT? "<function="
text_and_tool_call[lazy]: TEXT? "<tool_call>"
function[lazy]: SEPARATORS? "<function="
flat_name[lazy]: FLAT NAME
nested_name[lazy]: NESTED NAME
flat_arguments[lazy]: FLAT ARGUMENTS
nested_arguments[lazy]: NESTED ARGUMENTS

start: calls | (flat_name | nested_name)? text marked
marked: text_and_function tagged ending calls? | text_and_tool_call calls | end_or_token
calls: (call ending)+
call: flat_name name_first | nested_name name_first CLOSE
    | flat_arguments " "? name_last | nested_arguments " "? name_last CLOSE
    | function tagged | python
"""


def call_grammar(tools: Tools, tokenizer: Tokenizer) -> str:
    """In Lark. The arguments of a strict tool are the grammar `@tool{index}`, and those of the others are `@loose`."""
    separator = SEPARATOR.replace("/", r"\/")
    lines, rules = [_COMMON, f"SEPARATORS: /({separator}){{1,{MAX_SEPARATORS}}}/"], defaultdict[str, list[str]](list)
    for index, name in enumerate(tools.functions):
        arguments = f"@tool{index}" if name in tools.strict else "@loose"
        spellings = (json.dumps(name, ensure_ascii=escaped)[1:] for escaped in (False, True))
        rules[f"name{index}[lazy]"] += map(_literal, spellings)
        rules[f"python{index}[lazy]"].append(f'SEPARATORS? {_literal(name)} ".call"? "("')
        rules["name_first"].append(f"name{index} THEN_ARGUMENTS {arguments} CLOSE")
        rules["name_last"].append(f"{arguments} THEN_NAME name{index} CLOSE")
        rules["tagged"].append(f'{_literal(f"{name}>")} {arguments} "</function>"')
        in_python = f'"**" {arguments} ")"' if name in tools.strict else "KEYWORDS"  # Only JSON can follow a schema.
        rules["python"].append(f"python{index} {in_python}")

    tag, opens, closes = (tokenizer.special.get(each) for each in (PYTHON_TAG, "<tool_call>", "</tool_call>"))
    added = _any_of(tokenizer.added_text_ids() - {tag, opens} - tokenizer.stop_ids)
    between = _any_of([tag, opens, closes])
    rules["text"] = [f"TEXT? ({added} TEXT?)*" if added else "TEXT?"]
    rules["ending"] = [f"(SEPARATORS? {between}){{0,2}} SEPARATORS?" if between else "SEPARATORS?"]
    opened = [] if opens is None else [f"<[{opens}]> calls"]
    after_tag = ["calls", *opened, *["TEXT"] * takes_programs(tools)]
    rules["end_or_token"] = ['""', *opened, *(f"<[{tag}]> {each}" for each in after_tag if tag is not None)]
    return "\n".join(lines + [f"{rule}: {' | '.join(choices)}" for rule, choices in rules.items()])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any_of(tokens: Iterable[int | None]) -> str:
    """Empty if the vocabulary has none of them."""
    ids = sorted(token for token in tokens if token is not None)
    return f"<[{','.join(map(str, ids))}]>" if ids else ""
