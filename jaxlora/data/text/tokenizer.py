"""A Hugging Face tokenizer with its special tokens and chat template."""

import copy
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxlora.data.events import Log
from jaxlora.data.images import marks
from jaxlora.data.images.picture import PromptIds
from jaxlora.data.images.processors import PROCESSORS, Processor, has_processor, read_processor
from jaxlora.data.read.unread import is_media, refuse_media
from jaxlora.data.read.values import as_text, field_name, plain_value
from jaxlora.data.text.added_tokens import add_listed_tokens, add_new_tokens
from jaxlora.data.text.messages import read_messages
from jaxlora.data.text.parser import Parser
from jaxlora.data.text.pictured import TAG, ImageReader
from jaxlora.data.text.sides import Chat, Plain, Side, Tokens
from jaxlora.data.text.template import PLAIN, SetupFault, Template, read_variables
from jaxlora.data.text.vocabularies import convert, has_tokenizer
from jaxlora.display import Summarised, printable
from jaxlora.errors import InputError, check_number, logger, suggest
from jaxlora.lora.chat_format import FORMAT_FILE, PATTERNS, ChatFormat, read_format
from jaxlora.storage import files, hub

_AROUND = 32  # Characters. How a text is divided at one place depends on no more than these on either side.
_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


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
        if isinstance(prompt, dict) and not {"role", "from", "speaker"} & set(map(field_name, prompt)):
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


def load_tokenizer(
    source: files.PathLike,
    *,
    chat_template: files.PathLike | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    revision: str | None = None,
    add_tokens: Sequence[str] = (),
    max_image_tokens: int | None = None,
) -> Tokenizer:
    """Read a model's tokenizer and chat template.

    The ids are those of transformers, also where it splits white space differently from a Llama's tokenizer.json or
    from SentencePiece. A special token's text becomes that token, also with tekken.json, for which mistral-common
    supplies any missing chat template. An adapter's folder gets the tokenizer as a tokenizer.json.

    Args:
        source: A folder or a Hub id, which may go on with a subfolder. It has a tokenizer.json or, with an extra, a
            tokenizer.model or a tekken.json. That of an adapter or a merged model also gives its trained format.
        chat_template: Replaces the model's own template. It is Jinja text, a .jinja file, another model's folder, or
            "plain", a simple built-in one for base models.
        chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`, in training and in
            generation. A record's own `chat_template_kwargs` override them.
        revision: The branch, tag or commit of a Hub repository.
        add_tokens: Texts that each become one new token. `train` then trains a row for each, as part of the adapter.
            Those that the chat template writes are special tokens.
        max_image_tokens: The most tokens that one image becomes, in place of the model's own setting. Fewer are
            faster, and show the model less detail. An adapter that is trained with it records it.

    Returns:
        The `Tokenizer` that `load_data` and `generate` take.

    Example:
        >>> tokenizer = jl.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    return read_tokenizer(source, chat_template, chat_template_kwargs, revision, add_tokens, None, max_image_tokens)


def read_tokenizer(
    source: files.PathLike,
    chat_template: files.PathLike | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    revision: str | None = None,
    add_tokens: Sequence[str] = (),
    base: Path | None = None,
    max_image_tokens: int | None = None,
) -> Tokenizer:
    """`base` is the folder of an adapter's base, whose configs stand in for those that the adapter's folder lacks."""
    variables = read_variables(plain_value(chat_template_kwargs or {}), "chat_template_kwargs")
    spare = [*files.VOCABULARY_FILES, "chat_template.json", *files.PROCESSOR_FILES]
    wanted = [name for name in (*PATTERNS, "config.json", "adapter_config.json") if name not in spare]
    folder = hub.locate(source, wanted, spare=spare, revision=revision)
    if not has_tokenizer(folder):
        raise InputError(
            f"{source} has no tokenizer.json, tokenizer.model or tekken.json. To write the first, load the tokenizer "
            "with transformers.AutoTokenizer and call save_pretrained."
        )
    config = _optional(folder / "tokenizer_config.json")
    recorded = read_format(folder, with_reference=False) or ChatFormat()
    configs = [place / name for place in (folder, base) if place for name in ("generation_config.json", "config.json")]
    model_type = next(filter(None, (_optional(path).get("model_type") for path in configs)), recorded.model_type)
    names = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"
    texts = {name: json.dumps(files.read_json(folder / name)) for name in names if (folder / name).is_file()}
    if is_converted := not (path := folder / "tokenizer.json").is_file():
        backend, config = convert(folder, config, model_type)
    else:
        try:
            texts = {path.name: _read(path)} | texts
            backend = tokenizers.Tokenizer.from_str(texts[path.name])
        except Exception as error:  # tokenizers raises nothing more specific.
            raise InputError(f"{path} is not a usable tokenizer ({error}). Copy or download it again.") from error

    named = config if "added_tokens_decoder" in config else config | _optional(folder / "special_tokens_map.json")
    tokens = {key: value.get("content") if isinstance(value := named.get(key), dict) else value for key in _SPECIAL}
    tokens["eos_token"] = recorded.eos_token or tokens["eos_token"]
    special = {key: text for key, text in tokens.items() if text and isinstance(text, str)}
    add_listed_tokens(backend, config, special, folder)
    if is_converted:
        texts |= {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    templates = _own_templates(folder, config) if chat_template is None else _given_templates(chat_template)
    new_tokens = add_new_tokens(backend, add_tokens, [source for source, _ in templates.values()], texts)
    # A trainer saves tokenizer.json as it used it, so an adapter's stands unless its base is known to change it.
    is_rebuilt = model_type in ("llama", "idefics3") if model_type else not (folder / "adapter_config.json").exists()
    if is_rebuilt and not is_converted and _update_splitting(backend, config):
        texts["tokenizer.json"] = backend.to_str()
    texts |= _processor_files([folder, *filter(None, [base])], str(model_type), texts, max_image_tokens)

    stop_ids = []
    for path in configs:
        given = _optional(path).get("eos_token_id")
        stop_ids += [each for each in (given if isinstance(given, list) else [given]) if type(each) is int]
        if stop_ids:
            break
    merged = {**recorded.chat_template_kwargs, **variables}
    chat_format = dataclasses.replace(
        recorded, chat_template_kwargs=merged, model_type=model_type and str(model_type), files={}
    )
    tokenizer = Tokenizer(backend, special, templates, stop_ids, str(source), chat_format, texts, new_tokens)
    tokenizer.made_with = {
        "chat_template": chat_template,
        "chat_template_kwargs": variables,
        "add_tokens": list(add_tokens),
        "max_image_tokens": max_image_tokens,
    }
    if chat_template is not None or variables:
        tokenizer.template()
    return tokenizer


def _processor_files(folders: list[Path], model_type: str, texts: dict[str, str], most: int | None) -> dict[str, str]:
    """The image processor's files from the first folder that has them, with its settings for the `most` tokens."""
    found: dict[str, str] = {}
    for folder in folders if model_type in PROCESSORS else ():
        if not has_processor(found):
            paths = filter(Path.is_file, (folder / name for name in files.PROCESSOR_FILES))
            found = {path.name: path.read_bytes().decode("utf-8-sig", "replace") for path in paths}
    if most is not None:
        check_number("max_image_tokens", most, whole=True, least=1, most=1 << 20)
    if has_processor(found):
        patch = (_optional(folders[-1] / "config.json").get("vision_config") or {}).get("patch_size")
        try:
            return found | read_processor(model_type, texts | found, patch=patch, most_tokens=most and int(most))[1]
        except InputError:
            if most is not None:  # Otherwise the first image will meet the fault, and text need not.
                raise
    elif most is not None:
        lacks = (
            "has no preprocessor_config.json" if model_type in PROCESSORS else "is no model whose images jaxlora reads"
        )
        raise InputError(f"max_image_tokens is given, and {folders[0]} {lacks}. Leave it out.")
    return found


def _update_splitting(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> bool:
    """For some classes, transformers takes the rule for splitting text from the config, not from tokenizer.json."""
    kind = str(config.get("tokenizer_class"))
    if kind.startswith("GPT2Tokenizer"):  # SmolLM2's file splits at digits, which changes the spaces before them.
        prefix = bool(config.get("add_prefix_space"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    elif kind.startswith("LlamaTokenizer") and getattr(backend.model, "byte_fallback", False):  # Llama 2 and its kin.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = tokenizers.normalizers.Sequence([])
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        return False
    return True


def _optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}.") from error


def _own_templates(folder: Path, config: Mapping[str, Any] | None = None) -> dict[str, tuple[str, str]]:
    """{name: (Jinja text, where it came from)}. `config` stands for the folder's tokenizer_config.json."""
    if (main := folder / "chat_template.jinja").is_file():
        others = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        preamble = _optional(folder / FORMAT_FILE).get("preamble", "")  # It is for other programs.
        paths = others | {"default": main}
        return {name: (_read(path).removeprefix(str(preamble)), str(path)) for name, path in paths.items()}
    for path, values in ((folder / "tokenizer_config.json", config), (folder / "chat_template.json", None)):
        if given := (values or _optional(path)).get("chat_template"):
            listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
            if not all(isinstance(each, dict) and isinstance(each.get("template"), str) for each in listed):
                raise InputError(f"chat_template in {path} must be Jinja text or a list of named templates.")
            return {str(each.get("name")): (each["template"], str(path)) for each in listed}
    return {}


def _given_templates(given: files.PathLike) -> dict[str, tuple[str, str]]:
    if given == "plain":
        return {"default": (PLAIN, "jaxlora")}
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return {"default": (given, "the chat_template argument")}
    path = Path(os.path.expanduser(given))
    if os.path.isfile(path):
        return {"default": (_read(path), str(path))}
    if os.path.isdir(path) and (templates := _own_templates(path)):
        return templates
    raise InputError(f"chat_template is {str(given)!r}; give 'plain', Jinja text, or a file or folder that holds one.")
