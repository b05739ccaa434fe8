"""Reading the calls in a turn's text, in each of the ways that chat templates write them. Nothing is evaluated."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # The schemas of each tool's arguments, by its name and theirs.

_BAD_JSON = (ValueError, RecursionError)
_NOT_JSON = "it is not valid JSON"  # Python's own words differ between its versions, and these become tokens.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates write values with Jinja's `string`.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # What is wrong with a malformed one.


# (a turn without its stop token, the same without its reasoning, schemas) -> the text beside the calls, and the calls
Syntax = Callable[[str, str, Schemas], tuple[str, list[Call]]]


def tagged_json(whole: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Qwen 2.5 and 3: <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>."""
    return _between("<tool_call>", "</tool_call>", text, _from_object)


def tagged_parameters(whole: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Qwen 3.5 and Qwen3-Coder: <tool_call><function=f><parameter=x>1</parameter></function></tool_call>."""

    def read(body: str) -> Call:
        if not (found := re.fullmatch(r"<function=([^\n>]+)>(.*)</function>", body, re.DOTALL)):
            return _malformed(body, "write it as <function=NAME>...</function>")
        name, *parts = re.split(r"<parameter=([^\n>]+)>\n?(.*?)\n?</parameter>", found[2], flags=re.DOTALL)
        if (name + "".join(parts[2::3])).strip():
            return _malformed(body, "write each argument as <parameter=NAME>...</parameter>")
        known, pairs = schemas.get(found[1], {}), zip(parts[::3], parts[1::3], strict=True)
        return Call(found[1], {key: _typed(value, known.get(key, {})) for key, value in pairs})

    return _between("<tool_call>", "</tool_call>", text, read)


def bare_json(whole: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Llama 3: the turn is {"name": "f", "parameters": {"x": 1}}. Other JSON is an answer."""
    rest, calls = text.strip().removeprefix("<|python_tag|>").strip(), []
    if not (rest.startswith("{") and re.search(r'"name"\s*:', rest) and re.search(r'"(parameters|arguments)"', rest)):
        return text, []
    while rest.startswith("{"):
        try:
            end = json.JSONDecoder().raw_decode(rest)[1]
        except _BAD_JSON:
            end = len(rest)
        calls.append(_from_object(rest[:end]))
        rest = rest[end:].lstrip(";, \n")
    return rest, calls


def gemma(whole: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Gemma 4: <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>."""

    def as_json(piece: re.Match[str]) -> str:
        quoted, plain, key, word = piece.groups()
        if quoted is not None or key:
            return json.dumps(quoted if key is None else key.strip())
        return plain or _PYTHON_WORDS[word]

    def read(body: str) -> Call:
        if not (found := re.fullmatch(r"call:([^\s{]+)\s*(\{.*)", body, re.DOTALL)):
            return _malformed(body, "write it as call:NAME{...}")
        pieces = r'<\|"\|>(.*?)<\|"\|>|("(?:[^"\\]|\\.)*")|(?<=[{,])([^{}\[\],:"<]+)(?=:)|\b(True|False|None)\b'
        return _with_arguments(found[1], re.sub(pieces, as_json, found[2], flags=re.DOTALL))

    return _between("<|tool_call>", "<tool_call|>", text, read)


def harmony(whole: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """gpt-oss: a message whose header has to=functions.f, before or after its channel, and whose body is JSON."""
    words, calls = [], []
    for message in whole.split("<|end|>"):
        header, mark, body = message.partition("<|message|>")
        if (found := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)) and "<|" in message:
            calls.append(_with_arguments(found[1], body) if mark else Call(found[1], {}, "it has no arguments"))
        elif "analysis" not in header:
            words.append(body)
    return "".join(words), calls


SYNTAXES: tuple[Syntax, ...] = (tagged_json, tagged_parameters, gemma, harmony, bare_json)


def _between(opening: str, closing: str, text: str, read: Callable[[str], Call]) -> tuple[str, list[Call]]:
    (words, *parts), calls = text.split(opening), []
    for part in parts:
        body, is_closed, after = part.partition(closing)
        calls.append(read(body.strip()) if is_closed else _malformed(body, f"it does not end with {closing}"))
        words += after
    return words, calls


def _from_object(text: str) -> Call:
    try:
        value = json.loads(text, strict=False)
    except _BAD_JSON:
        return _malformed(text, _NOT_JSON)
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return _malformed(text, 'it has no "name"')
    if others := value.keys() - {"name", "arguments", "parameters", "type", "id"}:
        return _malformed(text, f"it has the key {min(others)!r:.40} outside its arguments")
    arguments = value.get("arguments", value.get("parameters")) or {}
    return _with_arguments(value["name"], arguments)


def _with_arguments(name: str, arguments: Any) -> Call:
    """They are an object, or JSON text that holds one."""
    try:
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except _BAD_JSON:
        return Call(name, {}, _NOT_JSON)
    return Call(name, arguments) if isinstance(arguments, dict) else Call(name, {}, "its arguments are not an object")


def _malformed(text: str, fault: str) -> Call:
    name = re.search(r'(?:"name"\s*:\s*"|<function=|call:)(\w+)', text)
    return Call(name[1] if name else "unknown", {}, fault)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """A value that was written without quotes. Only the schema can tell the text 7 from the number."""
    options = [kind for each in schema.get("anyOf", [schema]) for kind in _listed(each.get("type"))]
    word = _PYTHON_WORDS.get(text.strip(), text)
    try:
        value = json.loads(word, strict=False)
    except _BAD_JSON:
        return text
    kinds = {int: ("integer", "number"), float: ("number",), bool: ("boolean",), list: ("array",), dict: ("object",)}
    fits = schema.get("nullable") if value is None else any(map(options.__contains__, kinds.get(type(value), ())))
    return value if fits or "string" not in options else text


def _listed(kind: Any) -> list[Any]:
    return kind if isinstance(kind, list) else [kind]
