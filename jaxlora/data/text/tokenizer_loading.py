"""`load_tokenizer`: reading a tokenizer, its chat templates and its image processor from Hugging Face's files."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxlora.data.images.processors import PROCESSORS, has_processor, read_processor
from jaxlora.data.read.values import plain_value
from jaxlora.data.text.added_tokens import add_listed_tokens, add_new_tokens
from jaxlora.data.text.template import PLAIN, read_variables
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.vocabularies import convert, has_tokenizer
from jaxlora.errors import InputError, check_number
from jaxlora.lora.chat_format import FORMAT_FILE, PATTERNS, ChatFormat, read_format, write_format
from jaxlora.storage import files, hub

_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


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

    `max_image_tokens` changes these settings of the image processor:

    - For Idefics 3 and SmolVLM, `do_image_splitting` and `size`. SmolVLM-256M gets one tile from 64 tokens, up to 5
      from 320, 10 from 640, and 17 from 1,088, which is its default.
    - For the Qwen families, `max_pixels`. An image so thin that a single row of its tokens would be too long is
      refused.
    - For Gemma 4, `max_soft_tokens`, which is 70, 140, 280, 560 or 1,120. Gemma 3 always has 256 tokens.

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


def recorded_tokenizer(chat_format: ChatFormat) -> Tokenizer:
    """The tokenizer whose files a format holds."""
    with tempfile.TemporaryDirectory() as folder:
        write_format(chat_format.without_run(), Path(folder))
        return load_tokenizer(folder)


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
