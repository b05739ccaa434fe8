"""Telling what a path given as an adapter holds, and reading the adapter in a run's checkpoint."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxlora.errors import InputError
from jaxlora.lora.adapter import Adapter, entries, from_tensors
from jaxlora.lora.chat_format import PATTERNS, REFERENCE_FILE, ChatFormat, read_format
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.earlier_towers import saved_sites
from jaxlora.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE
from jaxlora.lora.sites import SCORE, Base
from jaxlora.lora.targets import adaptable_sites
from jaxlora.storage import checkpoint_files, files, hub, store

RUN_TOKENIZER = "tokenizer"  # The folder of a run that holds the format of all its checkpoints.


@dataclasses.dataclass(frozen=True)
class AdapterSource:
    """What can be known of an adapter without its base."""

    path: Path  # A folder or a file on this machine.
    is_checkpoint: bool = False
    base: str | None = None
    revision: str | None = None
    tokenizer: Path | None = None  # The folder of its own tokenizer.
    format: ChatFormat | None = None


def find_source(source: files.PathLike, revision: str | None = None) -> AdapterSource:
    """Download `source` if it is on the Hub, and refuse it by name if it is something other than an adapter."""
    path = Path(source).expanduser()
    if path.name == CONFIG_FILE:
        path = path.with_name(WEIGHTS_FILE)
    elif not path.is_file() and path.suffix != ".safetensors":
        wanted = CONFIG_FILE, WEIGHTS_FILE, REFERENCE_FILE, *PATTERNS
        spare = ["config.json", *files.PROCESSOR_FILES, *(name for name in PATTERNS if name in files.VOCABULARY_FILES)]
        path = hub.locate(source, [name for name in wanted if name not in spare], spare=spare, revision=revision)
    folder = path if path.is_dir() else path.parent
    if (folder / store.MANIFEST).is_file() and not (folder / WEIGHTS_FILE).exists() and path.suffix != ".safetensors":
        return _saved_by_jaxlora(folder)
    config: dict[str, Any] = {}
    with contextlib.suppress(InputError):  # Loading says what is wrong with it, unless it is given another config.
        config = files.read_json(folder / CONFIG_FILE)
    if "lora_parameters" in config or (path == folder and _only(folder, "adapters.safetensors")):
        raise InputError(
            f"{source} is an mlx-lm adapter, which is not in PEFT's format. Fuse it with `mlx_lm.fuse`, and load the "
            "result as a model."
        )
    if path == folder and not config and _only(folder, "config.json"):
        raise InputError(f"{source} holds a whole model, not an adapter. Pass it to load_model (--model).")
    if path == folder and (steps := sorted(folder.glob("step-" + "[0-9]" * 8))) and not config:
        raise InputError(f"{source} holds a run's checkpoints. Give one of them, such as {steps[-1]}.")
    if path != folder and path.name != WEIGHTS_FILE:  # The files beside it describe some other adapter.
        return AdapterSource(path)
    base, commit = (config.get(name) for name in ("base_model_name_or_path", "revision"))
    commit = None if commit == "unsloth" else commit  # Unsloth signed its adapters there. It is no revision.
    own = folder if (folder / "tokenizer.json").is_file() else None
    return AdapterSource(path, False, _text(base), _text(commit), own, read_format(folder))


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _only(folder: Path, name: str) -> bool:
    return (folder / name).exists() and not (folder / WEIGHTS_FILE).exists()


def is_whole_model(source: files.PathLike) -> bool:
    """Whether a folder or a Hub id holds a model, as opposed to an adapter. No weights are downloaded."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix == ".safetensors":
        return False
    folder = hub.locate(source, ["config.json", CONFIG_FILE])
    return (folder / "config.json").exists() and not (folder / CONFIG_FILE).exists()


def is_value_function(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Reading a checkpoint reports any damage.
        return bool(json.loads((folder / store.MANIFEST).read_bytes()).get("kind") == "value function")
    return False


def _saved_by_jaxlora(folder: Path) -> AdapterSource:
    if is_value_function(folder):
        raise InputError(
            f"{folder} is a value function, not an adapter. Pass it as --reward or, in Python, read it with "
            "OnlineValueFunction.load and pass that as a reward."
        )
    run = folder.resolve().parent.parent
    settings = files.read_json(run / "settings.json") if (run / "settings.json").is_file() else {}
    if folder.resolve().parent.name != "checkpoints" or settings.get("format") != "jaxlora run":
        return AdapterSource(folder, True)
    chat_format = read_format(run / RUN_TOKENIZER)
    own = run / RUN_TOKENIZER if chat_format and chat_format.files else None
    revision = chat_format.revision if chat_format else None
    return AdapterSource(folder, True, _text(settings.get("model")), revision, own, chat_format)


def checkpoint_arrays(folder: Path, section: str = "learner/adapter") -> tuple[store.Arrays, dict[str, Any]]:
    """The arrays under `section` of a checkpoint, by the rest of their names, and its metadata."""
    arrays, metadata = checkpoint_files.read(folder)
    if "progress" not in metadata:
        raise InputError(f"{folder} was written by save_state. Read it with load_state, and take the state's adapter.")
    if "list_of_trials" in metadata["fingerprints"]:
        raise InputError(f"{folder} is a checkpoint of a sweep. Run the sweep again to get each trial's adapter.")
    own = {name[len(section) + 1 :]: array for name, array in arrays.items() if f"{name}/".startswith(f"{section}/")}
    return own, metadata


def checkpoint_adapter(folder: Path, base: Base) -> Adapter:
    """The adapter as it was at a checkpoint's step."""
    arrays, metadata = checkpoint_arrays(folder)
    if (settings := metadata["fingerprints"]["lora_config"]) is None:
        raise InputError(
            f"{folder} holds your own pytree, not an Adapter. Read it with load_run(...).adapter_at(step)."
        )
    config, head = LoraConfig(**settings), arrays.get(f"weights/{SCORE}/weight")
    table = arrays.get(f"weights/{base.sites[0].name}/weight")
    sites = adaptable_sites(base, config, 1 if head is None else len(head), None if table is None else len(table))
    sites, tensors = saved_sites(sites, arrays), {}
    for entry in entries(config, sites):
        stack, found = arrays.get(f"weights/{entry.site.name}/{entry.part}"), None
        if stack is not None and stack.ndim == len(entry.index) and (entry.layer or 0) < len(stack):
            found = stack[entry.index]
        if found is None or found.shape != entry.shape:
            raise InputError(f"{folder} does not fit this model at {entry.key}. Give the base that it was trained on.")
        tensors[entry.key] = entry.to_file(found)
    adapter = from_tensors(tensors, config, sites, base.name)
    store.restore(adapter, arrays)  # A larger base's arrays would have been cut to fit, and this refuses them.
    return adapter
