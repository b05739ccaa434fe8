"""`--config`: taking back the settings.json of an earlier run, and recording what only the command knows."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxlora as jl
from jaxlora.cli.loading import DATA_FLAGS, MODEL_FLAGS, OBJECTIVE_FLAGS, Flags, chosen, fields_of
from jaxlora.errors import InputError, check_choice, suggest

VALIDATION = {"eval_data": "--eval-data", "eval_sets": "--eval-set", "eval_fraction": "--eval-fraction"}
_PATHS = ("data", "eval_data", "adapter", "chat_template")
_NOTED = (*_PATHS, "weights", "eval_sets", "eval_fraction", "chat_template_kwargs", *MODEL_FLAGS, *DATA_FLAGS)
_LISTS = ("data", "eval_data", "eval_sets", "columns")
_TEXTS = ("model", "objective", "adapter", "chat_template", "revision", "encoding", "text_as", "weights")
# A flag on the command line also displaces these recorded ones.
_RIVALS = {"steps": ["epochs"], "epochs": ["steps"], "data": ["weights"]} | {
    key: list(VALIDATION) for key in VALIDATION
}


def notes(flags: Flags) -> dict[str, Any]:
    """The flags that `train` does not record by itself. Paths are absolute, to be found from any folder."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [os.path.abspath(os.path.expanduser(each)) for each in value]
        return os.path.abspath(value) if os.path.exists(value) else value

    noted = {name: absolute(value) if name in _PATHS else value for name, value in chosen(flags, _NOTED).items()}
    if sets := [text.split("=", 1) for text in flags.get("eval_sets", ())]:
        noted["eval_sets"] = [f"{name}={absolute([path])[0]}" for name, path in sets]
    return noted


def with_recorded(flags: Flags) -> dict[str, Any]:
    """The settings in the file that `--config` names, as flags, under those on the command line."""
    from jaxlora.files import read_json

    path = Path(flags["config"]).expanduser()
    path = path / "settings.json" if path.is_dir() else path
    settings = read_json(path)
    try:
        recorded = _as_flags(settings, flags)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if path.name == "settings.json" and path.with_name("metrics.jsonl").exists():
        recorded["out"] = str(path.parent)  # The recorded path may be relative, and a run can be moved or copied.
    displaced = [rival for name, rivals in _RIVALS.items() if name in flags for rival in rivals]
    return {name: value for name, value in recorded.items() if name not in displaced} | dict(flags)


def _as_flags(settings: dict[str, Any], flags: Flags) -> dict[str, Any]:
    sections = ("model", "objective", "lora", "train", "notes")
    _check_known("The file", settings, (*sections, "format", "version", "versions", "fingerprints"))
    check_choice("format", settings.get("format", "jaxlora run"), ["jaxlora run"])
    if settings.get("version", 1) != 1:
        raise InputError(f"Its version is {settings['version']!r}, and this jaxlora reads version 1. Upgrade jaxlora.")
    objective, lora, train, noted = (_section(settings, name) for name in sections[1:])
    _check_known("objective", objective, ("name", *OBJECTIVE_FLAGS))
    _check_known("lora", lora, fields_of(jl.LoraConfig))
    _check_known("train", train, fields_of(jl.TrainConfig))
    if "format" not in settings:  # A script's notes are its own business; a file written by hand has no such excuse.
        _check_known("notes", noted, _NOTED)
    if _section(settings, "fingerprints").get("optimizer"):
        raise InputError("That run had its own optimizer, and the command has only AdamW. Run it from Python.")

    name = objective.pop("name", None) or "sft"
    found = chosen(noted, _NOTED) | {"model": settings.get("model"), "objective": name}
    if flags.get("objective", name) == name:
        found |= objective
    if "adapter" in flags or found.get("adapter"):  # The adapter brings its own.
        lora = {} if "adapter" in flags else chosen(lora, ["lora_dropout"])
    if lora.get("task_type") == "SEQ_CLS":  # The reward objective adds its head again.
        del lora["task_type"]
    found = {key: value for key, value in found.items() if value is not None} | lora | train
    for key, value in chosen(found, _TEXTS).items():
        if not isinstance(value, str):
            raise InputError(f"{key} is {value!r}; it must be text.")
    for key, value in chosen(found, _LISTS).items():
        found[key] = value if isinstance(value, list) else [value]
        if not found[key] or not all(isinstance(each, str) for each in found[key]):
            raise InputError(f"{key} is {value!r}; it must be text or a list of texts.")
    return found


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    value = settings.get(name) or {}
    if not isinstance(value, dict):
        raise InputError(f"{name} is {value!r}; it must be a JSON object, as in a run's settings.json.")
    return dict(value)


def _check_known(where: str, values: dict[str, Any], known: Iterable[str]) -> None:
    for name in values:
        if name not in known:
            raise InputError(f"{where} has the unknown field {name!r}.{suggest(name, known)}")
