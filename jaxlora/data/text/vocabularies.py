"""Tokenizers that come without a tokenizer.json: SentencePiece's tokenizer.model and Mistral's tekken.json.

Their own libraries read them. They are then rebuilt for `tokenizers`, which gives the offsets that labels are placed
by, and a tokenizer.json to save beside an adapter.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from jaxlora.errors import InputError, first_line, import_extra
from jaxlora.storage import files

SENTENCEPIECE = "tokenizer.model"
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # SentencePiece's types of piece.
_UNIGRAM = 1

Config = dict[str, Any]  # The contents of tokenizer_config.json.


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", files.TEKKEN, SENTENCEPIECE))


def convert(folder: Path, config: Config, model_type: str | None) -> tuple[tokenizers.Tokenizer, Config]:
    """The tokenizer in `folder`, and `config` with what its file adds to that."""
    path = folder / files.TEKKEN if (folder / files.TEKKEN).is_file() else folder / SENTENCEPIECE
    try:
        backend, own = _tekken(path) if path.name == files.TEKKEN else _sentencepiece(path, config, model_type)
        config = own | {key: value for key, value in config.items() if value is not None}
        if "added_tokens_decoder" not in config and (listed := folder / "added_tokens.json").is_file():
            added = files.read_json(listed)
            backend.add_tokens([AddedToken(text, normalized=False) for text in sorted(added, key=added.__getitem__)])
            backend.add_special_tokens([x for x in config.get("additional_special_tokens", ()) if isinstance(x, str)])
        given = (config.get(f"add_{name}") and config.get(name) for name in ("bos_token", "eos_token"))
        start, end = ([x["content"] if isinstance(x, dict) else x] if x else [] for x in given)
        if special := [(text, backend.token_to_id(text)) for text in start + end]:
            single = [*start, "$A", *end]
            backend.post_processor = processors.TemplateProcessing(single, [*single, "$B:1", *end], special)
    except InputError:
        raise
    except Exception as error:  # These libraries raise anything from an AssertionError to a plain Exception.
        raise InputError(
            f"{path} is not a usable tokenizer ({first_line(error)}). Copy or download it again. If transformers reads "
            "it, call save_pretrained there to write a tokenizer.json."
        ) from error
    return backend, config


def _library(name: str, extra: str, path: Path) -> ModuleType:
    return import_extra(name, extra, f"Reading {path}")


def _merges(ranks: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third. The third of the lowest rank comes first."""
    splits = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    pairs = [(left, right) for left, right in splits if left in ranks and right in ranks]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], len(pair[0])))


def _tekken(path: Path) -> tuple[tokenizers.Tokenizer, Config]:
    theirs = _library("mistral_common.tokens.tokenizers.tekken", "tekken", path).Tekkenizer.from_file(path)
    templates = _library("mistral_common.integrations.chat_templates.chat_templates", "tekken", path)
    # A byte-level vocabulary writes each byte as one visible character.
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(256 + number) for number, byte in enumerate(hidden)}
    special = [str(getattr(x, "value", x)) for x in map(theirs.id_to_piece, range(theirs.num_special_tokens))]
    numbers = range(len(special), theirs.n_words)
    ranks = {theirs.id_to_byte_piece(number).decode("latin-1").translate(letters): number for number in numbers}
    vocabulary = ranks | {text: number for number, text in enumerate(special)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(ranks), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(files.read_json(path)["config"]["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    backend.add_special_tokens(special)
    named = {f"{name}_token": special[getattr(theirs, f"{name}_id")] for name in ("bos", "eos", "unk", "pad")}
    has_template = any((path.parent / name).is_file() for name in ("chat_template.jinja", "chat_template.json"))
    template = None if has_template else templates.convert_tokenizer_to_chat_template(path)
    return backend, named | {"add_bos_token": True, "chat_template": template}


def _sentencepiece(path: Path, config: Config, model_type: str | None) -> tuple[tokenizers.Tokenizer, Config]:
    proto = _library("sentencepiece.sentencepiece_model_pb2", "sentencepiece", path).ModelProto()
    proto.ParseFromString(path.read_bytes())
    if not proto.pieces:
        raise ValueError("it has no pieces")
    trained, texts = proto.trainer_spec, [piece.piece for piece in proto.pieces]
    for number, token in (config.get("added_tokens_decoder") or {}).items():  # It may give spare pieces a use.
        if int(number) < len(texts) and token["content"] not in texts:
            texts[int(number)] = token["content"]
    control, whole = (
        [text for text, piece in zip(texts, proto.pieces, strict=True) if piece.type == kind]
        for kind in (_CONTROL, _USER_DEFINED)
    )
    # For Llama and Gemma, transformers joins pieces in the order of their ids. For others, it follows the file.
    kind = str(config.get("tokenizer_class") or {"llama": "Llama"}.get(model_type or "", model_type)).lower()
    is_llama, is_gemma = kind.startswith("llama") and model_type in (None, "llama"), kind.startswith("gemma")
    if is_llama or is_gemma:
        backend = _by_ids(texts, trained.unk_piece)
        backend.add_tokens([AddedToken(text, normalized=False) for text in whole])
        if has_prefix := is_llama and config.get("add_prefix_space") is not False:
            scheme = "always" if config.get("legacy") else "first"
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        backend = _by_scores(proto, texts, whole, legacy=config.get("legacy", True))
        has_prefix = proto.normalizer_spec.add_dummy_prefix
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)
    backend.add_special_tokens(control)
    ids = {"bos_token": trained.bos_id, "eos_token": trained.eos_id, "unk_token": trained.unk_id}
    return backend, {name: texts[number] for name, number in ids.items() if number >= 0}


def _by_ids(texts: list[str], unknown: str) -> tokenizers.Tokenizer:
    ids = {text: number for number, text in enumerate(texts)}
    backend = tokenizers.Tokenizer(models.BPE(ids, _merges(ids), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    return backend


def _by_scores(proto: Any, texts: list[str], whole: list[str], *, legacy: bool) -> tokenizers.Tokenizer:
    """What SentencePiece itself does. With `legacy`, the text after each special token starts anew."""
    trained, rules, pieces = proto.trainer_spec, proto.normalizer_spec, list(zip(texts, proto.pieces, strict=True))
    if trained.model_type == _UNIGRAM:
        model: Any = models.Unigram([(text, x.score) for text, x in pieces], trained.unk_id, trained.byte_fallback)
    else:
        ranks = {text: (-x.score, number) for number, (text, x) in enumerate(pieces) if x.type == _NORMAL}
        options = {"fuse_unk": True, "byte_fallback": trained.byte_fallback, "ignore_merges": bool(whole)}
        ids = {text: number for number, text in enumerate(texts)}
        model = models.BPE(ids, _merges(ranks), unk_token=trained.unk_piece, **options)
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    steps += [normalizers.Replace(" ", "▁")] * rules.escape_whitespaces
    cuts: list[Any] = []
    if rules.add_dummy_prefix and legacy:
        steps.append(normalizers.Prepend("▁"))
    elif rules.add_dummy_prefix:
        cuts.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        cuts.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Sequence(cuts)
    return backend
