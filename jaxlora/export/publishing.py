"""`push_to_hub`: uploading the files that make up an adapter, a merge or a GGUF file, and no others."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlora.errors import HubError, InputError, check_choice, logger
from jaxlora.export import gguf_files
from jaxlora.export.modelfile import modelfile_of
from jaxlora.lora import card
from jaxlora.lora.card import CARD_FILE
from jaxlora.lora.chat_format import FORMAT_FILE, FORMAT_FILES, REFERENCE_FILE
from jaxlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from jaxlora.models.saving import MERGE_NOTE
from jaxlora.models.tensors import INDEX, SINGLE, read_index
from jaxlora.storage import files, hub

Upload = dict[str, Path]  # By the name in the repository.

_MODEL_CONFIG = "config.json"
_BESIDE = (*FORMAT_FILES, *files.PROCESSOR_FILES, files.TEKKEN)
# Loaders would read one of these together with an upload that lacks it.
_RIVALS = (CONFIG_FILE, _MODEL_CONFIG, SINGLE, INDEX, *FORMAT_FILES)
_VOCABULARIES = ("tokenizer.json", "added_tokens.json", *files.VOCABULARY_FILES)
_PATH_KEY = re.compile("(^|_)(path|file|dir)$")
_LOCAL = re.compile(r"[/~\\]|\.\.?/|[A-Za-z]:[/\\]")
_HEADER_BYTES = 2**26  # More than any vocabulary takes.


def push_to_hub(source: files.PathLike, repository: str, *, public: bool = False) -> str:
    """Upload an adapter, a merge or a GGUF file to the Hugging Face Hub, with its card, in one commit.

    Only the weights, their configs, the trained format and the card are sent, without local paths. The token is that
    of `hf auth login`, or HF_TOKEN.

    A card that was edited on the Hub stays, unless you have edited yours. A GGUF adapter goes without its base, so
    upload that file too if its users need it.

    Args:
        source: An adapter's folder, a merge's folder, or a GGUF file that jaxlora wrote.
        repository: "owner/name". If it does not exist, it is created as a private one.
        public: Create it as a public one, or write to one that is public already. A private one stays private.

    Returns:
        The repository's address.

    Example:
        >>> jl.push_to_hub("runs/a/adapter", "me/tuned")
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    path = Path(source).expanduser()
    with tempfile.TemporaryDirectory() as scratch:
        is_gguf = path.suffix.lower() == gguf_files.SUFFIX
        upload = _of_gguf(path, Path(scratch)) if is_gguf else _of_folder(path, repository, Path(scratch))
        _check_no_paths(upload, path)
        kind = "gguf" if is_gguf else "adapter" if CONFIG_FILE in upload else "model"
        held = open_repository(repository, kind, public=public)
        _check_rivals(repository, [name for name in _RIVALS if name in held and name not in upload and not is_gguf])
        with _reporting(repository):
            if CARD_FILE in held and card.is_unedited(_text(upload[CARD_FILE])):
                theirs = HfApi().hf_hub_download(repository, CARD_FILE, cache_dir=scratch)
                if (is_gguf and not set(held).isdisjoint(_RIVALS)) or not card.is_unedited(_text(Path(theirs))):
                    logger.info("%s has a card of its own, which stays.", repository)
                    del upload[CARD_FILE]
            operations = [CommitOperationAdd(name, str(file)) for name, file in upload.items()]
            commit = HfApi().create_commit(repository, operations, commit_message="Upload with jaxlora")
    logger.info("Uploaded %s to %s.", ", ".join(upload), commit.repo_url)
    return str(commit.repo_url)


def check_repository(repository: str) -> None:
    if not isinstance(repository, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise InputError(f"The repository is {repository!r}; give its owner and its name, such as 'me/tuned'.")


def _check_rivals(repository: str, rivals: list[str]) -> None:
    if rivals:
        raise InputError(
            f"{repository} holds {', '.join(rivals)} from another model or adapter, which loaders would read with "
            "these files. Choose another repository."
        )


def open_repository(repository: str, kind: str, *, public: bool) -> list[str]:
    """Create the repository unless it exists, and give its files' names. `kind` is "adapter", "model" or "gguf"."""
    from huggingface_hub import HfApi

    check_repository(repository)
    check_choice("public", public, (False, True))
    with _reporting(repository):
        HfApi().create_repo(repository, private=not public, exist_ok=True)
        found = HfApi().model_info(repository)
    if not (found.private or public):
        raise InputError(
            f"{repository} is public, so nothing was uploaded. To publish there, pass public=True (--public). "
            "Otherwise choose another name, or make it private in its settings."
        )
    if found.private and public:
        logger.warning("%s exists and is private, which it stays. Its settings on the Hub can change that.", repository)
    held = [each.rfilename for each in found.siblings or ()]
    _check_rivals(repository, [name for name in (_MODEL_CONFIG, SINGLE, INDEX) if name in held and kind == "adapter"])
    return held


@contextlib.contextmanager
def _reporting(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client lets its HTTP library's errors through, and that library varies.
        raise HubError(
            f"Cannot upload to {repository} ({hub.reason_of(error)}). It needs a connection, and a token that may "
            "write there: run `hf auth login`, or set HF_TOKEN."
        ) from error


def _text(path: Path) -> str:
    with files.reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text, which the Hub needs. Save it as that.") from error


def _written(path: Path, text: str) -> Path:
    files.write_text(path, text)
    return path


def _of_gguf(path: Path, scratch: Path) -> Upload:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    with files.reading(path), path.open("rb") as file:
        if (source := gguf_files.source_of(path)) is None or b"quantize.imatrix." in file.read(_HEADER_BYTES):
            raise InputError(f"Another program wrote {path}, whose metadata may name local files. Use `hf upload`.")
    upload = {path.name: path}
    usage = [f"llama-server --model {'base.gguf --lora ' * (source.kind == 'adapter')}{path.name}"]
    if modelfile := modelfile_of(path):
        text = re.sub(r'(?im)^(FROM|ADAPTER) +("?)(?:[./~]|[A-Z]:)(?:.*[/\\])?', r"\1 \2./", _text(modelfile))
        upload[modelfile.name] = _written(scratch / modelfile.name, text)
        usage.append(f"ollama create tuned --file {modelfile.name}")
    text = card.short_card(f"GGUF {source.kind}", "gguf", source.base, "For llama.cpp and Ollama:", usage)
    return upload | {CARD_FILE: _written(scratch / CARD_FILE, text)}


def _of_folder(folder: Path, repository: str, scratch: Path) -> Upload:
    base = None
    if is_adapter := (folder / CONFIG_FILE).is_file():
        names, base = [CONFIG_FILE, WEIGHTS_FILE], files.read_json(folder / CONFIG_FILE).get("base_model_name_or_path")
    elif (folder / _MODEL_CONFIG).is_file():
        shards = [INDEX, *sorted(set(read_index(folder).values()))] if (folder / INDEX).is_file() else [SINGLE]
        names = [_MODEL_CONFIG, *shards]
        base = files.read_json(folder / MERGE_NOTE).get("base_model") if (folder / MERGE_NOTE).is_file() else None
    else:
        hint = f" The run's adapter is {folder / 'adapter'}." if (folder / "adapter").is_dir() else ""
        raise InputError(f"{folder} is neither an adapter's folder, a merge's folder nor a GGUF file.{hint}")
    for name in names:
        if not (folder / name).is_file() or not re.fullmatch(r"[\w.-]+\.(json|safetensors)", name):
            raise InputError(f"{folder} has no usable {name}. Save it again.")
    upload = {name: folder / name for name in (*names, *_BESIDE) if (folder / name).is_file()}
    upload |= {f"{each.parent.name}/{each.name}": each for each in folder.glob("additional_chat_templates/*.jinja")}

    for name, path in sorted(upload.items(), key=lambda item: item[0] == FORMAT_FILE):  # It has the others' checksums.
        if name in (WEIGHTS_FILE, REFERENCE_FILE):
            upload[name] = _clean_weights(path, scratch / name)
        elif name.endswith(".json") and name not in (*_VOCABULARIES, INDEX):
            values = _without_paths(found := files.read_json(path))
            if name == FORMAT_FILE:
                values["objective"] = {key: x for key, x in values.get("objective", {}).items() if not _is_local(x)}
                values["sha256"] = {each: _checksum(upload, each, folder) for each in found.get("sha256", {})}
            if values != found:
                upload[name] = _written(scratch / name, json.dumps(values, indent=2) + "\n")

    if (folder / CARD_FILE).is_file():
        text = card.for_publishing(_text(folder / CARD_FILE), repository)
    elif is_adapter:
        usage = [f'model, tokenizer, adapter = jaxlora.load_tuned("{repository}")']
        text = card.short_card("LoRA adapter", "peft", None if _is_local(base) else base, "With jaxlora:", usage)
    else:
        usage = [f'transformers.pipeline("text-generation", "{repository}")']
        text = card.short_card("Merged model", "transformers", base, "With transformers:", usage)
    if is_adapter and _is_local(base):
        logger.warning("The base is a local folder, so the upload does not name it. Its users must pass model=.")
    return upload | {CARD_FILE: _written(scratch / CARD_FILE, text)}


def _checksum(upload: Upload, name: str, folder: Path) -> str:
    if name not in upload:
        raise InputError(f"{folder} has no {name}, which {FORMAT_FILE} lists. Put it back, or save it again.")
    return hashlib.sha256(upload[name].read_bytes()).hexdigest()


def _is_local(value: object) -> bool:
    return isinstance(value, str) and bool(_LOCAL.match(value) or ("/" in value and os.path.exists(value)))


def _without_paths(value: Any) -> Any:
    """JSON without the fields in which transformers and PEFT note where they read something."""
    if not isinstance(value, dict):
        return value
    kept = {key: _without_paths(x) for key, x in value.items() if not (_PATH_KEY.search(key) and isinstance(x, str))}
    if (base := value.get(key := "base_model_name_or_path")) is not None:
        kept[key] = None if _is_local(base) else base
    return kept


def _clean_weights(path: Path, copy: Path) -> Path:
    """An adapter's weights have its config as metadata, and so the base's path."""
    with files.open_tensors(path) as reader:
        found = reader.metadata() or {}
        known = ("format", "r", "lora_alpha", "target_modules", "adapter_config", "served_scaling")
        kept = {key: found[key] for key in known if key in found}
        if "adapter_config" in kept and (config := json.loads(kept["adapter_config"])) != _without_paths(config):
            kept["adapter_config"] = json.dumps(_without_paths(config))
        if kept == found:
            return path
        files.write_tensors(copy, {key: reader.get_tensor(key) for key in reader.keys()}, kept)  # noqa: SIM118
    return copy


def _check_no_paths(upload: Upload, source: Path) -> None:
    """What the user wrote in a card, a template or a Modelfile is not rewritten, so a path in it stops the upload."""
    places = {Path.home(), Path.cwd(), source.absolute().parent}
    starts = [rf"(?<![\w.:/-]){re.escape(str(place))}[/\\]\w\S*" for place in places if place != place.parent]
    for name, path in upload.items():
        is_text = name not in _VOCABULARIES and not name.lower().endswith((".safetensors", gguf_files.SUFFIX))
        if is_text and starts and (found := re.search("|".join(starts), _text(path))):
            raise InputError(f"{name} holds the local path {found[0]}, so nothing was uploaded. Take it out.")
