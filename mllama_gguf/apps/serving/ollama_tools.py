"""Tools and their calls as Ollama reads them, put in OpenAI's shapes."""

from typing import Any

_SCHEMA_KEYWORDS = {
    name.lower(): name for name in ("type", "description", "enum", "items", "anyOf", "properties", "required", "$defs")
}


def lower_names(given: dict[str, Any]) -> dict[str, Any]:
    """Go matches the names of a struct's fields in any case."""
    return {name.lower(): value for name, value in given.items()}


def read_call(given: dict[str, Any]) -> dict[str, Any]:
    call = lower_names(given)
    return call | {"function": lower_names(call["function"])} if isinstance(call.get("function"), dict) else call


def read_tool(given: dict[str, Any]) -> dict[str, Any]:
    tool = read_call(given)
    if isinstance(function := tool.get("function"), dict) and "parameters" in function:
        function["parameters"] = _schema(function["parameters"])
    return tool | {"type": str(tool.get("type") or "function").lower()}


def _schema(given: Any) -> Any:
    """Its keywords may be in any case, unlike its properties' names. Go writes "" or null for one that is not set."""
    if isinstance(given, list):
        return list(map(_schema, given))
    if not isinstance(given, dict):
        return given
    schema = {}
    for name, value in given.items():
        keyword = _SCHEMA_KEYWORDS.get(name.lower())
        if keyword in ("items", "anyOf"):
            value = _schema(value)
        elif keyword in ("properties", "$defs") and isinstance(value, dict):
            value = {key: _schema(each) for key, each in value.items()}
        if not (keyword and value in (None, "")):
            schema[keyword or name] = value
    return schema


def called_name(call: dict[str, Any]) -> Any:
    function = call.get("function", call)
    return function.get("name") if isinstance(function, dict) else None
