"""The format that an adapter was trained in, and the files that keep it beside the adapter's weights."""

import base64
import copy
import dataclasses
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxlora.errors import InputError, logger
from jaxlora.storage import files

FORMAT_FILE = "chat_format.json"
REFERENCE_FILE = "reference_adapter.safetensors"
HEAD_FILE = "head_config.json"
FORMAT_FILES = (FORMAT_FILE, REFERENCE_FILE, HEAD_FILE, *files.TOKENIZER_FILES)
PATTERNS = (FORMAT_FILE, *files.TOKENIZER_FILES, "additional_chat_templates/*.jinja")
_VERSION = 2  # Version 1 has none of the fields from pad_token_id to reading.
_KEPT_FILE = re.compile(
    "|".join(map(re.escape, (*files.TOKENIZER_FILES, *files.PROCESSOR_FILES, REFERENCE_FILE)))
    + r"|additional_chat_templates/[\w-]+\.jinja"
)
# The JSON type of each field, and of its items if it is a list.
_TYPES: dict[str, tuple[Any, Any]] = {
    "chat": (bool | None, None),
    "system": (str | None, None),
    "chat_template_kwargs": (dict, None),
    "stop_token_ids": (list, int),
    "stop_strings": (list, str),
    "answer_token_ids": (list, int),
    "classes": (list, str),
    "eos_token": (str | None, None),
    "model_type": (str | None, None),
    "preamble": (str, None),
    "revision": (str | None, None),
    "pad_token_id": (int | None, None),
    "quantize": (str | None, None),
    "dtype": (str | None, None),
    "objective": (dict, None),
    "reading": (dict, None),
    "sha256": (dict, None),
}
READING = ("max_length", "overlong", "labels", "keep_reasoning", "columns")

Holder = TypeVar("Holder")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How to prompt a tuned model, where its answers end, and what it takes to get the figures of its training."""

    chat: bool | None = None  # Whether prompts went through the chat template. None if only some did, or it is unknown.
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    answer_token_ids: tuple[int, ...] = ()  # Special tokens that were trained as part of an answer.
    classes: tuple[str, ...] = ()  # What a classifier's outputs stand for.
    # The base's EOS. Other programs stop at the one in tokenizer_config.json, so that may be the end of a turn instead.
    eos_token: str | None = None
    model_type: str | None = None  # How text is split can depend on it.
    preamble: str = ""  # Jinja at the start of each saved template, which gives other programs the defaults above.
    revision: str | None = None  # The base's commit on the Hub.
    pad_token_id: int | None = None  # For an adapter with a head: a token that it is never read at.
    quantize: str | None = None  # The options of `load_model` that the base was loaded with.
    dtype: str | None = None
    objective: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # Its name and settings.
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # Options of `load_data`.
    # The weights file of the reference policy's adapter, unless that policy is the base alone.
    reference: bytes | None = dataclasses.field(default=None, repr=False)
    # Hugging Face's tokenizer, template, generation and image processor files, as texts by name.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False, hash=False)

    @property
    def template(self) -> str | None:
        """The chat template's own text."""
        saved = self.files.get("chat_template.jinja")
        return saved and saved.removeprefix(self.preamble)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"reference": self.reference and base64.b64encode(self.reference).decode()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "ChatFormat":
        found: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
        found["reference"] = found["reference"] and base64.b64decode(found["reference"])
        return cls(**found)

    def without_run(self) -> "ChatFormat":
        """What still holds for weights that no run ended with, such as a sum of adapters."""
        return dataclasses.replace(self, objective={}, reading={}, reference=None)


def format_of(adapter: Any) -> ChatFormat | None:
    return getattr(adapter, "_chat_format", None)


def with_format(adapter: Holder, chat_format: ChatFormat | None, *, lacks_data: bool = False) -> Holder:
    """A copy of `adapter` that carries `chat_format`.

    It is no part of the pytree, so adapters of one shape still share compiled programs and can be mapped together.
    What JAX rebuilds from an adapter's leaves has no format. One that `lacks_data` was trained on batches whose data
    set is unknown, and cannot be saved until that is named.
    """
    if chat_format is None and not hasattr(adapter, "sites"):
        return adapter
    other = copy.copy(adapter)
    object.__setattr__(other, "_chat_format", chat_format or format_of(adapter))
    object.__setattr__(other, "_lacks_data", lacks_data)
    return other


def read_format(folder: Path, *, with_reference: bool = True) -> ChatFormat | None:
    """The format that `folder` records, if it does."""
    if not (folder / FORMAT_FILE).is_file():
        return None
    values = _read_record(folder / FORMAT_FILE)
    texts = {}
    for name in values.pop("sha256", {}):
        try:
            if name != REFERENCE_FILE:
                texts[name] = (folder / name).read_bytes().decode("utf-8-sig")
            elif with_reference:
                values["reference"] = (folder / name).read_bytes()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot read {folder / name}, which is part of the format that {FORMAT_FILE} records ({error}). "
                f"Put it back, or remove {FORMAT_FILE} to use the base model's own format."
            ) from error
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return ChatFormat(**values, files=texts)


def _read_record(path: Path) -> dict[str, Any]:
    values = files.read_json(path)
    if (version := values.pop("version", _VERSION)) not in range(1, _VERSION + 1):
        raise InputError(f"{path} has version {version!r}, and this jaxlora reads up to {_VERSION}. Upgrade jaxlora.")
    for name, value in values.items():
        if name not in _TYPES:
            raise InputError(f"{path} has the unknown field {name!r}. Remove it; the fields are {', '.join(_TYPES)}.")
        kind, item = _TYPES[name]
        if not isinstance(value, kind) or (item and not all(type(each) is item and each != "" for each in value)):
            wanted = f"a list of {item.__name__}" if item else getattr(kind, "__name__", str(kind))
            raise InputError(f"{path}: {name} is {value!r}; it must be {wanted}. Correct it or save the adapter again.")
    if strange := [name for name in values.get("sha256", {}) if not _KEPT_FILE.fullmatch(name)]:
        raise InputError(f"{path} lists {strange[0]!r}, which is not one of a tokenizer's files. Remove it.")
    if strange := [name for name in values.get("reading", {}) if name not in READING]:
        raise InputError(f"{path}: reading has the unknown field {strange[0]!r}. Remove it.")
    return values


def write_format(chat_format: ChatFormat, folder: Path, *, overwrite: bool = False) -> None:
    """Write the format's files. Unless told to `overwrite`, leave any that the user put there or has edited."""
    record = folder / FORMAT_FILE
    ours = _read_record(record).get("sha256", {}) if record.is_file() and not overwrite else {}
    contents = {name: text.encode() for name, text in chat_format.files.items()}
    contents |= {REFERENCE_FILE: chat_format.reference} if chat_format.reference else {}
    checksums = {name: _checksum(content) for name, content in contents.items()}
    for name in {**ours, **checksums}:
        path = folder / name
        with files.reading(path):
            found = _checksum(path.read_bytes()) if files.is_present(path) else None
        if found == checksums.get(name):
            continue
        if found not in (None, ours.get(name)) and not overwrite:
            logger.warning("%s is your own, so it stays. Remove it and save again to get the trained one.", path)
        elif name in checksums:
            with files.replacing(path) as scratch:
                scratch.write_bytes(contents[name])
        else:  # An earlier export wrote it, and other programs would take it for part of this one.
            path.unlink()
    values = {name: getattr(chat_format, name) for name in _TYPES if name != "sha256"}
    files.write_json(record, {"version": _VERSION, **values, "sha256": checksums})


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
