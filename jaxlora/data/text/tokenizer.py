"""A Hugging Face tokenizer with its special tokens and chat template."""

import copy
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from jaxlora.data.events import Log
from jaxlora.data.images import marks
from jaxlora.data.images.picture import PromptIds
from jaxlora.data.images.processors import PROCESSORS, Processor, has_processor, read_processor
from jaxlora.data.read.shapes import ROLE_FIELDS
from jaxlora.data.read.unread import is_media, refuse_media
from jaxlora.data.read.values import as_text, field_name, plain_value
from jaxlora.data.text.messages import read_messages
from jaxlora.data.text.parser import Parser
from jaxlora.data.text.pictured import TAG, ImageReader
from jaxlora.data.text.sides import Chat, Plain, Side, Tokens
from jaxlora.data.text.template import SetupFault, Template
from jaxlora.display import Summarised, printable
from jaxlora.errors import InputError, logger, suggest
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.storage import files

_AROUND = 32  # Characters. How a text is divided at one place depends on no more than these on either side.


class Tokenizer(Summarised):
    """Text to token ids and back. Make one with `load_tokenizer`."""

    made_with: Mapping[str, Any] = {}  # The arguments of `load_tokenizer`, for a run to record.

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special: Mapping[str, str],
        templates: Mapping[str, tuple[str, str]],
        stop_ids: Iterable[int],
        name: str,
        chat_format: ChatFormat,
        texts: Mapping[str, str],
        new_tokens: Mapping[int, list[int]],
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        # What the post-processor puts in front is added here instead, so that it is never added twice.
        marked = backend.post_process(backend.encode("a", add_special_tokens=False))
        lead = marked.special_tokens_mask.index(0) if 0 in marked.special_tokens_mask else 1
        self._start = marked.ids[:lead]
        backend.post_processor = None  # It would also trim the offsets that labels are placed by.

        self.name = name
        self.format = chat_format  # The defaults for prompts, and what a tuned model's record says of its answers.
        self.files = dict(texts)  # What it was read from, for saving beside an adapter.
        self.new_tokens = dict(new_tokens)  # The ids of `add_tokens`, each with those that spelt its text before.
        self._backend, self.special, self._sources = backend, dict(special), dict(templates)
        self._variables = dict(chat_format.chat_template_kwargs)
        self._templates: dict[str, Template] = {}
        self._processor: Processor | None = None
        self.eos_id: int | None = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self.stop_ids = tuple(dict.fromkeys(each for each in (self.eos_id, *stop_ids) if each is not None))
        if self.eos_id is None and self.stop_ids:
            self.eos_id = self.stop_ids[0]
        # Whether transformers would end a plain text with the EOS, which a whole model's head is then read at.
        self.adds_eos: bool = marked.special_tokens_mask[-1:] == [1] and marked.ids[-1] == self.eos_id
        self.vocab_size: int = backend.get_vocab_size()
        added = backend.get_added_tokens_decoder()
        self.whole_ids = frozenset(added)  # The tokens that are never split, or joined to their neighbours.
        self.special_ids = frozenset(number for number, token in added.items() if token.special)
        # The id of characters outside the vocabulary. A tokenizer that falls back on bytes has no such characters.
        unknown = None if getattr(backend.model, "byte_fallback", False) else getattr(backend.model, "unk_token", None)
        self.unknown_id: int | None = backend.token_to_id(unknown) if unknown else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._sources)

    @property
    def reads_images(self) -> bool:
        return self.format.model_type in PROCESSORS

    def image_processor(self) -> Processor:
        """How the model reads images. Its files are looked into only now, since text needs none of them."""
        if self._processor is None:
            if not has_processor(self.files):
                raise SetupFault(
                    f"{self.name} has no preprocessor_config.json, which says how the model reads images. "
                    "Copy that and processor_config.json from the model that it was made from."
                )
            try:
                processor, _ = read_processor(str(self.format.model_type), self.files)
            except InputError as error:
                raise SetupFault(f"Cannot read images for {self.name}. {error}") from error
            if self.token_id(processor.token) not in self.whole_ids:
                raise SetupFault(
                    f"{self.name} has no token {processor.token} for images. Use the model's own tokenizer."
                )
            self._processor = processor
        return self._processor

    def with_images_of(self, chat_format: ChatFormat) -> "Tokenizer":
        """A copy that prepares images as `chat_format` records, unless it was given a `max_image_tokens` itself."""
        saved = {name: text for name, text in chat_format.files.items() if name in files.PROCESSOR_FILES}
        if not has_processor(saved) or self.made_with.get("max_image_tokens") or saved.items() <= self.files.items():
            return self
        other = copy.copy(self)
        other.files = {name: text for name, text in self.files.items() if name not in files.PROCESSOR_FILES} | saved
        other._processor = None
        return other

    def reads_images_unlike(self, chat_format: ChatFormat) -> bool:
        """Whether `chat_format` records another way to prepare images than this tokenizer's."""
        if not (self.reads_images and has_processor(chat_format.files)):
            return False
        return read_processor(str(self.format.model_type), chat_format.files)[0] != self.image_processor()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Turn text into token ids.

        Args:
            text: The string to encode.
            add_special_tokens: Start with one BOS, if this tokenizer uses one.

        Returns:
            A list of token ids. No EOS is added.

        Example:
            >>> ids = tokenizer.encode("Once upon a time")
        """
        ids = self._backend.encode(as_text(text, "text"), add_special_tokens=False).ids
        return self.missing_start(ids) + ids if add_special_tokens else ids

    def encode_prompt(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Mapping[str, Any],
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Turn a prompt into the token ids to generate from.

        Args:
            prompt: A string, which is encoded as it stands, or a list of messages, which go through the chat template
                and are followed by the header of an answer. Or a record, such as `{"question": ..., "images": ...}`.
            tools: Descriptions of tools for the chat template. They are ignored for a string.
            chat_template_kwargs: Variables for the chat template, over the tokenizer's own. So are these.

        Returns:
            A list of token ids. Those of an image are negative, and the list keeps that image in its `pictures`.

        Example:
            >>> ids = tokenizer.encode_prompt([{"role": "user", "content": "Name three rivers."}])
        """
        if isinstance(prompt, str):
            return self.encode(prompt)
        side, _pictures = self._read_prompt(plain_value(prompt))  # They stay loaded for as long as this is held.
        if isinstance(side, Tokens):
            return side.ids
        if isinstance(side, Plain):
            pictures, ids = marks.marked([side.text]), self.encode(marks.expanded_plain(side.text))
        else:
            messages, tools = side.messages, tools or side.tools
            if self.format.system and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self.format.system}, *messages]
            template = self.template(tools).with_variables({**(chat_template_kwargs or {}), **(side.variables or {})})
            ids = self.encode(template.render(template.adapted(messages), tools, prompt=True), add_special_tokens=False)
            pictures = marks.marked(message["content"] for message in messages)
        return PromptIds(marks.filled(ids, bytearray(len(ids)), pictures, self.token_id)[0]) if pictures else ids

    def _read_prompt(self, prompt: Any) -> tuple[Side, object]:
        images = ImageReader(self.image_processor if self.reads_images else None, log := Log())
        if isinstance(prompt, dict) and ROLE_FIELDS.isdisjoint(map(field_name, prompt)):
            record, images.listed = images.split(prompt)
            parser = Parser({}, None, False, False, log, self.format, images)
            side = parser.parse(record or {"text": TAG * len(images.listed.sources)}).sides[0]
            for key in filter(is_media, parser.shape.unused):
                refuse_media(key, record[key])
            if parser.shape.form == "pair":
                raise InputError(f"The prompt has the field {parser.shape.keys['answer']!r}, an answer. Remove it.")
            return side, images.pictures
        if not (messages := read_messages(prompt, "prompt", log)):
            raise InputError("The prompt has no messages. Give at least one.")
        return images.placed([Chat(messages, 0, None, None)])[0], images.pictures

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Turn token ids into text.

        Args:
            ids: The token ids of one sequence. Those of an image give the model's special token for images.
            skip_special_tokens: Leave out special tokens, such as BOS and EOS.

        Returns:
            The text.

        Example:
            >>> tokenizer.decode(tokenizer.encode("Once upon a time"))
        """
        ids = [int(each) for each in ids]
        if self.reads_images and min(ids, default=0) < 0:
            image = self.token_id(self.image_processor().token)
            ids = [each if each >= 0 or image is None else image for each in ids]
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_id(self, text: str) -> int | None:
        return self._backend.token_to_id(text)

    def with_defaults(self, **changes: Any) -> "Tokenizer":
        """A copy with other values in its format, such as `system` or `chat`. Template variables can only be added."""
        other = copy.copy(self)
        other.format = dataclasses.replace(self.format, **changes)
        if (variables := dict(other.format.chat_template_kwargs)) != self._variables:
            other._variables = variables
            other._templates = {name: each.with_variables(variables) for name, each in self._templates.items()}
            vars(other).pop("fingerprint", None)
        return other

    def unfinished_piece(self) -> int | None:
        """A token that stops short of a whole character, and so ends no text. Only byte-level vocabularies have one."""
        pieces = (each for each in self._backend.get_vocab().items() if "\xc2" <= each[0][-1:] <= "\xf4")
        cut = [(len(piece), number) for piece, number in pieces if self.decode([number]).endswith("\ufffd")]
        return max(cut)[1] if cut else None

    def token_text(self, number: int) -> str:
        return str(self._backend.id_to_token(number))

    def encode_many(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Ids and character offsets with no token added, computed on all cores."""
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def joins(self, text: str, place: int) -> bool:
        """Whether the tokens of `text` before `place` are not those of text[:place], as where one runs over it."""
        start = max(place - _AROUND, 0)
        before, both = (
            self._backend.encode(text[start:end], add_special_tokens=False) for end in (place, place + _AROUND)
        )
        return both.ids[: len(before)] != before.ids

    def missing_start(self, ids: list[int]) -> list[int]:
        """The BOS that plain text with these ids still needs."""
        return [] if ids[: len(self._start)] == self._start else self._start

    def template(self, tools: Any = None) -> Template:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._templates:
            if name not in self._sources:
                raise SetupFault(
                    f"{self.name} has no chat template, and conversations need one. Use the model's instruct "
                    "version, or pass chat_template='plain' (--chat-template plain) or a .jinja file, both to "
                    "train and to generate. Records of text, or of prompt and completion strings, need none."
                )
            source, origin = self._sources[name]
            self._templates[name] = Template(source, self.special | self._variables, origin)
            warn_of_unread(self._templates[name], self._variables)
        return self._templates[name]

    @property
    def templates(self) -> dict[str, str]:
        """The Jinja text of each chat template, by name."""
        return {name: source for name, (source, _) in self._sources.items()}

    @property
    def template_origins(self) -> list[str]:
        return [origin for _, origin in self._sources.values()]

    @functools.cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches the special tokens, such as those that open and close a turn."""
        added = self._backend.get_added_tokens_decoder().values()
        texts = {token.content for token in added if token.special} | set(self.special.values())
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    @functools.cached_property
    def fingerprint(self) -> str:
        settings = json.dumps([self._start, self.eos_id, self.special, self.templates], sort_keys=True)
        settings += repr(self._variables) if self._variables else ""
        return hashlib.sha256((self._backend.to_str() + settings).encode()).hexdigest()

    def _summary(self) -> Mapping[str, object]:
        template = "yes" if self.has_chat_template else "none"
        return {"name": self.name, "vocabulary": f"{self.vocab_size:,}", "chat template": template}


def warn_of_unread(template: Template, variables: Mapping[str, Any]) -> None:
    for key in sorted(variables.keys() - template.names):
        unread = f"chat_template_kwargs sets {key!r}, which the chat template from {template.origin} does not read."
        logger.warning("%s", printable(unread + suggest(key, template.names)))
