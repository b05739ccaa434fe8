"""The model cards of an exported adapter and of uploads."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlora.errors import logger
from jaxlora.lora.adapter import Adapter
from jaxlora.lora.chat_format import HEAD_FILE
from jaxlora.lora.portable import serving_advice
from jaxlora.storage import files
from jaxlora.storage.hub import hub_id

CARD_FILE = "README.md"
_HERE = "path/to/this/folder"
# The checksum is that of the card with this line left blank.
_MARK = "<!-- Written by jaxlora, and rewritten at each export until you edit it. Checksum: {} -->"
_MARKED = re.compile(_MARK.format("([0-9a-f]+)"))


def write_card(adapter: Adapter, folder: Path, settings: Mapping[str, Any]) -> None:
    """Write README.md, unless the folder has one that the user wrote or edited."""
    path, text = folder / CARD_FILE, _card(adapter, settings)
    with files.reading(path):
        found = path.read_text(encoding="utf-8", errors="replace") if files.is_present(path) else None
    if found is None or is_unedited(found):
        files.write_text(path, text)
    elif "<!-- Written by jaxlora" in found and _MARKED.findall(found) != _MARKED.findall(text):
        logger.warning("%s has your edits, so it stays as it is. Remove it to get an up-to-date card.", path)


def is_unedited(card: str) -> bool:
    mark = _MARKED.search(card)
    return mark is not None and mark[1] == _checksum(card.replace(mark[0], "", 1))


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _marked(library: str, base: str | None, lines: list[str]) -> str:
    header = ["---", f"library_name: {library}", "tags: [lora, jaxlora]"]
    # The Hub refuses a card whose base_model is a local path, or has a subfolder.
    header += [f"base_model: {json.dumps(hub_id(base))}"] * bool(hub_id(base))
    start, body = "\n".join([*header, "---", ""]), "\n".join(lines) + "\n"
    return start + _MARK.format(_checksum(start + body)) + body


def short_card(title: str, library: str, base: str | None, lead: str, usage: list[str]) -> str:
    return _marked(library, base, ["", "", f"# {title}", "", lead, "", *(f"    {line}" for line in usage)])


def for_publishing(card: str, repository: str) -> str:
    """`card` under its name on the Hub. Of the run's texts it keeps single words, as others may be paths or data."""

    def without_texts(block: re.Match[str]) -> str:
        strings = re.compile(r'"(?:[^"\\]|\\.)*"(:?)')
        return strings.sub(lambda x: x[0] if x[1] or re.fullmatch(r'"([\w-]*|\d[\w.+]*)"', x[0]) else '"..."', block[0])

    text = re.sub(r"(?m)^## Training\r?\n\r?\n(    .*\n)+", without_texts, card.replace(_HERE, repository))
    return _MARKED.sub(_MARK.format(_checksum(_MARKED.sub("", text))), text) if is_unedited(card) else text


def _card(adapter: Adapter, settings: Mapping[str, Any]) -> str:
    lines = ["", "", f"# {'Classifier' if adapter.classes else 'Reward' if adapter.has_head else 'LoRA'} adapter", ""]
    lines += [f"{adapter.parameter_count():,} trained parameters, in PEFT's format. To load them with jaxlora:", ""]
    call = f'model, tokenizer, adapter = jaxlora.load_tuned("{_HERE}")'
    lines += [f"    {call}" if adapter.base_name else f'    adapter = jaxlora.load_adapter("{_HERE}", model)']
    if adapter.has_head:
        lines += ["", "With PEFT:", "", f'    head = json.load(open(f"{{folder}}/{HEAD_FILE}"))']
        lines += ['    options = {"id2label": dict(enumerate(head["labels"])), "pad_token_id": head["pad_token_id"]}']
        lines += ["    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)"]
    if adapter.base_name and (advice := serving_advice(adapter, _HERE)):
        lines += ["", advice]
    for title, values in (("Adapter", adapter.config.to_dict()), ("Training", settings)):
        if values:
            # An indented block shows any text as it is.
            block = json.dumps(values, indent=2, default=str).splitlines()
            lines += ["", f"## {title}", "", *(f"    {line}" for line in block)]
    return _marked("peft", adapter.base_name, lines)
