"""Writing a tokenizer and its format as Hugging Face's files, so that other programs prompt and stop alike."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from jaxlora.data.text.template import TODAY
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.lora.chat_format import ChatFormat

_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def with_files(tokenizer: Tokenizer, chat_format: ChatFormat, end_token: int | None = None) -> ChatFormat:
    """`chat_format` with the files of `tokenizer`. An `end_token` that is no stop token yet becomes their EOS."""
    texts = dict(tokenizer.files)
    names = ("tokenizer_config.json", "generation_config.json", "special_tokens_map.json")
    config, generation, special = (json.loads(texts.get(name, "{}")) for name in names)
    for name in ("chat_template", "auto_map"):
        config.pop(name, None)
    # Any other class would have transformers split text in that class's way, and not as tokenizer.json says.
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    if not config.get("eos_token") and tokenizer.eos_id is not None:  # The class had supplied it.
        config["eos_token"] = tokenizer.special.get("eos_token") or tokenizer.token_text(tokenizer.eos_id)
    if chat_format.pad_token_id is not None:
        config["pad_token"] = special["pad_token"] = tokenizer.token_text(chat_format.pad_token_id)
    if end_token is not None and end_token not in tokenizer.stop_ids:
        config["eos_token"] = special["eos_token"] = tokenizer.decode([end_token], skip_special_tokens=False)
    generation.pop("_from_model_config", None)  # With it, transformers prefers config.json.
    if stops := list(chat_format.stop_token_ids):
        generation["eos_token_id"] = stops if stops[1:] else stops[0]
    if chat_format.stop_strings:
        generation["stop_strings"] = list(chat_format.stop_strings)
    for name, values in zip(names, (config, generation, special), strict=True):
        if name in texts or name != "special_tokens_map.json":
            texts[name] = json.dumps(values, indent=2) + "\n"

    eos, saved_eos = tokenizer.special.get("eos_token"), config.get("eos_token")
    variables = dict(chat_format.chat_template_kwargs)
    system: Any = chat_format.system
    if system and "default" in tokenizer.templates and tokenizer.template().needs_parts:
        system = [{"type": "text", "text": system}]
    preamble = _preamble(system, variables) + _fixed_date(tokenizer.templates.values())
    if isinstance(saved_eos, str) and saved_eos != eos and any("eos_token" in x for x in tokenizer.templates.values()):
        preamble += f"{{% set eos_token = {literal(eos or '')} %}}"
    preamble += "\n" * bool(preamble)  # Jinja drops one newline after a tag, which must not be the template's own.
    for name, source in tokenizer.templates.items():
        if name == "default":
            texts["chat_template.jinja"] = preamble + source
        elif re.fullmatch(r"[\w-]+", name):
            texts[f"additional_chat_templates/{name}.jinja"] = preamble + source
    return dataclasses.replace(chat_format, eos_token=eos, preamble=preamble, files=texts)


def _preamble(system: Any, variables: dict[str, Any]) -> str:
    """Jinja that makes the system prompt and the variables a template's defaults."""
    tags = [
        f"{{% if {name} is not defined %}}{{% set {name} = {literal(value)} %}}{{% endif %}}"
        for name, value in variables.items()
        if name.isidentifier()
    ]
    if system:
        message = literal({"role": "system", "content": system})
        tags.append(
            f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{message}] + messages %}}{{% endif %}}"
        )
    return "".join(tags)


def _fixed_date(templates: Iterable[str]) -> str:
    """Jinja that gives templates the date of training, where other programs would give them each day's own."""
    forms = sorted({form for source in templates for _, form in _DATE.findall(source)})
    cases = "".join(
        f"{{% if form == {literal(x)} %}}{{{{ {literal(TODAY.strftime(x))} }}}}{{% endif %}}" for x in forms
    )
    return cases and f"{{% macro strftime_now(form) %}}{cases}{{% endmacro %}}"


def literal(value: Any) -> str:
    """A JSON value in Jinja, with only the escapes that llama.cpp's Jinja knows too."""
    if isinstance(value, str):
        escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
        return f'"{value.translate(str.maketrans(escapes))}"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return "none" if value is None else json.dumps(value)
