"""Reading JSON and safetensors, and writing without losing anything."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy, which safetensors looks up by name.
import numpy as np
import safetensors
import safetensors.numpy

from jaxlora.errors import InputError, StorageError, first_line

PathLike = str | os.PathLike[str]

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TEKKEN = "tekken.json"
# Other forms of what tokenizer.json holds. Where there is one of those, transformers need not have cached these.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", TEKKEN)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`, in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it or fetch it again.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors reader that yields NumPy arrays. Its file stays mapped, and so resident, until it closes."""
    try:
        with safetensors.safe_open(path, framework="numpy") as reader:
            yield reader
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Copy or download it again.") from error
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or is not a safetensors file ({error}). Copy or download it again."
        ) from error


def map_bytes(path: Path, key: str) -> np.ndarray:
    """A tensor of 8-bit floats as uint8, read as it is used. safetensors does not give NumPy such types."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(size))[key]
    return np.asarray(np.memmap(path, np.uint8, "r", 8 + size + entry["data_offsets"][0], tuple(entry["shape"])))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report the operating system's errors in the block as a failure to read saved data in `path`."""
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename or path, error.strerror or first_line(error)) from error


def unreadable(path: PathLike, reason: str) -> StorageError:
    return StorageError(
        f"Cannot read {path} ({reason}). Nothing has been changed. Check its permissions and its disk, and try again."
    )


def is_present(path: Path) -> bool:
    """Whether there is anything at `path`. Unlike `Path.exists`, it does not take an error or a dead link for a no."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True


def remove_partial_files(folder: Path) -> None:
    """Remove the scratch files that a kill left inside `replacing`. Nobody else may be writing in `folder`."""
    for entry in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            entry.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It becomes `path`, in one step, only if the block ends without an error."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors ignores the umask and writes mode 0600.
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"Cannot write {path}: {reason}. Free some space or choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Write `value` with its keys in the order given, which some formats depend on."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file whose bytes depend on its contents alone."""
    # safetensors copies an array's memory as it lies, which scrambles a transposed or strided one.
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        safetensors.numpy.save_file(arrays, scratch, metadata=dict(metadata))
        # It also lists metadata in hash order, which changes from one call to the next.
        with scratch.open("rb+") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
            header["__metadata__"] = dict(metadata)
            file.seek(8)
            file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


def cache_folder(name: str) -> Path:
    """Where rebuildable files of one kind live: under $JAXLORA_CACHE, or else the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxlora"
    return Path(os.environ.get("JAXLORA_CACHE") or home) / name
