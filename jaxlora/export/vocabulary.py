"""A tokenizer as llama.cpp describes it. One for which llama.cpp would give other ids is refused by name."""

import dataclasses
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import tokenizers

from jaxlora.data.text.endings import Ending, turn_ending
from jaxlora.data.text.template import TODAY
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tokenizer_files import literal, with_files
from jaxlora.errors import InputError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's types of token.
STOP_KEYS = ("eos", "eot", "eom")

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# llama.cpp knows splitters by name. Each is its rules in order, and whether a word in the vocabulary skips the merges.
_SPLITTERS = {
    (("GPT-2",), False): "gpt-2",
    (("digits", "GPT-2"), False): "smollm",
    ((_by_words("{1,3}"),), True): "llama-bpe",
    ((_by_words("{1,3}"),), False): "dbrx",
    ((_by_words(""),), False): "qwen2",
    ((_by_case("", ""),), True): "tekken",
    ((_by_case(f"{_ENDINGS}?", "{1,3}"),), False): "gpt-4o",
}
# In a model with Phi-3 in its name, llama.cpp drops the spaces after every added token but these.
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_CONVERSATION = [{"role": role, "content": "Name a river."} for role in ("user", "assistant", "user")]


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    tokens: Mapping[str, Any]  # The metadata that only a whole model has.
    prompting: Mapping[str, Any]  # The metadata of the templates and the stop tokens.
    is_chat: bool
    bos: str  # The token that llama.cpp adds, if it adds one.
    lead: str  # What the template writes first, in place of a space that the tokenizer adds.
    strips_spaces: bool
    stop_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]


def vocabulary_of(tokenizer: Tokenizer, rows: int) -> Vocabulary:
    """`rows` is the size of the model's embedding, which may have spare rows or lack unused tokens."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    spec, chat_format = json.loads(backend.to_str()), tokenizer.format
    model, is_chat = spec["model"], tokenizer.has_chat_template and chat_format.chat is not False
    if model["type"] != "BPE" or any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        _refuse(tokenizer, f"its model is {model['type']}, and only plain BPE is supported")
    if max(model["vocab"].values()) >= rows:
        _refuse(tokenizer, f"it has more tokens than the model's {rows:,}")
    is_bytes = not model["byte_fallback"]
    pieces, types = _pieces(tokenizer, model["vocab"], rows, is_bytes)
    keys: dict[str, Any] = {"tokens": pieces, "token_type": types}
    if is_bytes:
        merges = list(map(" ".join, model["merges"])) or ["[PAD] [PAD]"]  # llama.cpp needs one. This joins no tokens.
        keys |= {"model": "gpt2", "pre": _splitter(tokenizer, spec), "merges": merges}
    else:
        _check_sentencepiece(tokenizer, spec)
        # llama.cpp first joins the pair whose result has the best score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(piece, len(model["merges"]))) for piece in pieces]
        keys |= {"model": "llama", "pre": "default", "scores": scores}

    whole = {pieces[n]: n for n, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    prompts = _sample_prompts(tokenizer) if is_chat else ["Name a river."]
    adds_space, lead, strips = _spacing(tokenizer, backend, whole, prompts, is_bytes)
    start = tokenizer.missing_start([])
    if len(start) > 1:
        _refuse(tokenizer, "it starts a text with several tokens")
    # A template decides for itself whether there is a BOS. llama.cpp does not add a second.
    adds_bos = bool(start) and tokenizer.encode(prompts[0], add_special_tokens=not is_chat)[:1] == start

    ending = turn_ending(tokenizer) if is_chat else Ending(None, "")
    stops = dict.fromkeys((ending.token, *chat_format.stop_token_ids, *tokenizer.stop_ids))
    stop_ids = tuple(each for each in stops if each is not None and each < rows)
    if not stop_ids:
        _refuse(tokenizer, "it has no EOS token, and llama.cpp would stop at an ordinary one")
    named = {name: tokenizer.token_id(text) for name, text in tokenizer.special.items()}
    bos = next(each for each in (*start, named.get("bos_token"), stop_ids[0]) if each is not None)
    ids = {"bos": bos, "unknown": named.get("unk_token"), "padding": named.get("pad_token")}
    keys |= {f"{name}_token_id": each for name, each in ids.items() if each is not None and each < rows}
    keys |= {"add_bos_token": adds_bos, "add_eos_token": False, "add_space_prefix": adds_space}
    prompting = {f"tokenizer.ggml.{name}_token_id": each for name, each in zip(STOP_KEYS, stop_ids, strict=False)}
    return Vocabulary(
        tokenizer,
        {f"tokenizer.ggml.{name}": value for name, value in keys.items()},
        prompting | _templates(tokenizer, lead),
        is_chat,
        pieces[bos] if adds_bos else "",
        lead,
        strips,
        stop_ids,
        chat_format.stop_strings or ((ending.text,) if ending.text and ending.token is None else ()),
    )


def _refuse(tokenizer: Tokenizer, reason: str) -> NoReturn:
    raise InputError(
        f"llama.cpp would not read text as the tokenizer of {tokenizer.name} does: {reason}. Merge into a folder "
        "instead."
    )


def _pieces(tokenizer: Tokenizer, own: Mapping[str, int], rows: int, is_bytes: bool) -> tuple[list[str], list[int]]:
    pieces, types = [f"[PAD{number}]" for number in range(rows)], [_UNUSED] * rows
    for piece, number in own.items():
        is_byte = not is_bytes and re.fullmatch("<0x[0-9A-F]{2}>", piece)
        pieces[number], types[number] = piece, _BYTE if is_byte else _NORMAL
    for number in (each for each in tokenizer.whole_ids if each < rows):
        piece = pieces[number] = tokenizer.token_text(number)
        if piece == tokenizer.special.get("unk_token") and not is_bytes:
            types[number] = _UNKNOWN
        elif number in tokenizer.special_ids and number not in tokenizer.format.answer_token_ids:
            types[number] = _CONTROL  # It is left out of answers.
        elif is_bytes or "▁" not in piece or piece not in own:  # Gemma lists its runs of spaces, which merges make.
            types[number] = _USER_DEFINED
    return pieces, types


def _steps(part: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normaliser or a pre-tokenizer, as a flat list."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for each in part.get("normalizers") or part.get("pretokenizers") or () for step in _steps(each)]


def _splitter(tokenizer: Tokenizer, spec: Mapping[str, Any]) -> str:
    """The value of tokenizer.ggml.pre."""
    if others := [step["type"] for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]:
        _refuse(tokenizer, f"it has the normalizer {others[0]}")
    steps, rules = _steps(spec["pre_tokenizer"]), []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            rules += ["GPT-2"] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            rules.append("digits")
        elif step["type"] == "Split" and step["behavior"] == ("Removed" if step["invert"] else "Isolated"):
            rules.append(step["pattern"].get("Regex"))
        else:
            rules.append(step["type"])
    key = (tuple(rules), spec["model"]["ignore_merges"])
    if key not in _SPLITTERS or steps[-1]["type"] != "ByteLevel":
        found = f"{json.dumps(spec['pre_tokenizer'])}, with ignore_merges {key[1]}"
        _refuse(tokenizer, f"its pre_tokenizer ({found}) is none of {', '.join(_SPLITTERS.values())}")
    return _SPLITTERS[key]


def _check_sentencepiece(tokenizer: Tokenizer, spec: Mapping[str, Any]) -> None:
    """llama.cpp only writes spaces as ▁, and may put one in front."""
    allowed: list[dict[str, Any]] = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        {"type": "Metaspace", "replacement": "▁", "split": False},
        {"type": "Split", "pattern": {"String": " "}},  # Gemma's, which comes when no spaces are left.
    ]
    for step in _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"]):
        if not any(all(step.get(key) == value for key, value in each.items()) for each in allowed):
            _refuse(tokenizer, f"it has the step {json.dumps(step):.200}")


def _sample_prompts(tokenizer: Tokenizer) -> list[str]:
    system = [{"role": "system", "content": tokenizer.format.system}] if tokenizer.format.system else []
    return [tokenizer.template().render(system + _CONVERSATION[:turns], prompt=True) for turns in (1, 3)]


def _spacing(
    tokenizer: Tokenizer, backend: tokenizers.Tokenizer, whole: Mapping[str, int], prompts: list[str], is_bytes: bool
) -> tuple[bool, str, bool]:
    """llama.cpp's options for spaces with which the prompts get the ids of training.

    It cuts a text at the `whole` tokens. It can put a space before every part or before none, and drop the spaces that
    follow those tokens. SentencePiece tokenizers differ in both, and many put a space before the first part alone.
    """
    cuts = re.compile(f"({'|'.join(map(re.escape, sorted(whole, key=len, reverse=True))) or '(?!)'})")

    def ids_of(text: str, adds_space: bool, strips: bool) -> list[int]:
        ids: list[int] = []
        for before, part in itertools.pairwise(["", *cuts.split(text)]):
            part = part.lstrip() if strips and before in whole and before not in _KEEP_SPACES else part
            if part in whole:
                ids.append(whole[part])
            elif is_bytes:
                ids += tokenizer.encode(part, add_special_tokens=False)
            elif part:
                ids += [each.id for each in backend.model.tokenize((" " * adds_space + part).replace(" ", "▁"))]
        return ids

    usual = not is_bytes and tokenizer.token_text(tokenizer.encode("a", add_special_tokens=False)[0]).startswith("▁")
    spaces = [(True, ""), (False, ""), (False, " ")] if usual else [(False, "")]
    can_strip = all(tokenizer.token_id(each) is not None for each in (*_KEEP_SPACES, "</s>"))
    for strips, (adds_space, lead) in itertools.product((False, True)[: 1 + can_strip], spaces):
        if all(
            ids_of(lead + text, adds_space, strips) == tokenizer.encode(text, add_special_tokens=False)
            for text in prompts
        ):
            return adds_space, lead, strips
    _refuse(tokenizer, f"it treats the spaces around the special tokens in {prompts[0]!r:.200} in another way")


def _templates(tokenizer: Tokenizer, lead: str) -> dict[str, Any]:
    """The saved templates, after Jinja that sets the variables to which llama.cpp would give values of its own."""
    saved, variables = with_files(tokenizer, tokenizer.format).files, tokenizer.format.chat_template_kwargs
    fixed = {"bos_token": "", "eos_token": "", "date_string": TODAY.strftime("%d %b %Y"), **tokenizer.special}
    fixed |= {name: variables[name] for name in ("enable_thinking", "date_string") if name in variables}
    keys: dict[str, Any] = {}
    for name, source in tokenizer.templates.items():
        path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        tags = [f"{{% set {key} = {literal(value)} %}}" for key, value in fixed.items() if key in source]
        tags += [f"{{% if true %}}{{{{ {literal(lead)} }}}}{{% endif %}}"] * bool(lead)
        if path in saved:  # Jinja drops one newline after a tag, which must not be the template's own.
            text = "".join(tags) + "\n" * bool(tags) + saved[path]
            keys["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = text
    return keys
