"""OUT/run.yaml: the run's settings as flags, with which `jaxlora train --config` repeats it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxlora.config import TrainConfig
from jaxlora.lora.config import LoraConfig
from jaxlora.runs.checkpoints import step_path
from jaxlora.storage import files

UNKNOWN = "???"  # The value of a setting that only Python could give.
FROM_COMMAND = "made_by_command"  # In a run's notes, which are then its flags.
_HEADING = "# jaxlora wrote this. To repeat the run: jaxlora train --config THIS_FILE --out NEW_FOLDER\n"
# A key may be a flag or the setting that it gives, so this is for the look alone, except that TRL has another epsilon.
_KEYS = {"learning_rate": "lr", "r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
_KEYS |= {"target_modules": "targets", "use_dora": "dora", "use_rslora": "rslora", "epsilon": "adam_epsilon"}
_KEYS |= {"target_parameters": "target_parameter", "columns": "column", "metrics": "metric", "classes": "class"}
_KEYS |= {"add_tokens": "add_token", "tools": "tool", "eval_sets": "eval_set"}
_ALWAYS = ("r", "lora_alpha", "target_modules", "learning_rate", "batch_size", "seed")


def as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flags for the settings of a run on a `Model`, less the fields that are at their defaults."""
    notes, inputs, objective = dict(settings["notes"]), settings["inputs"], dict(settings["objective"])
    lora = _changed(LoraConfig(), settings["lora"] or {})
    if "trainable_token_indices" in notes:  # As it was before training added rows.
        lora["trainable_token_indices"] = notes.pop("trainable_token_indices")
    if lora.get("task_type") == "SEQ_CLS":  # The objective adds its head again.
        del lora["task_type"]
    if not notes.pop(FROM_COMMAND, False):
        notes = {"data": UNKNOWN} | inputs["flags"] | dict.fromkeys(inputs["not_recorded"], UNKNOWN)
        notes |= {"optimizer": UNKNOWN} if settings["fingerprints"]["optimizer"] else {}
    elif revision := inputs["flags"].get("revision"):
        notes["revision"] = revision
    if "adapter" in notes:  # It brings its own, and its dropout may not be the default.
        lora = {name: x for name, x in lora.items() if x == []} | {"lora_dropout": settings["lora"]["lora_dropout"]}
    given = {"model": settings["model"] or UNKNOWN, "objective": objective.pop("name")} | objective | notes
    given = {name: value for name, value in given.items() if value not in (None, [], {})}
    train = _changed(TrainConfig(), settings["train"])
    del train["out"]  # It is wherever this file is.
    if branch := settings.get("branch"):
        train["branch_from"] = str(step_path(Path(branch["run"]), branch["step"]))
    return given | lora | train


def _changed(default: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    usual = dataclasses.asdict(default) | default.to_dict()
    return {name: value for name, value in values.items() if name in _ALWAYS or value != usual[name]}


def is_recorded(path: Path) -> bool:
    return path.read_bytes().startswith(_HEADING.encode())


def write(folder: Path, settings: Mapping[str, Any]) -> None:
    """A run.yaml that the user wrote stays, and this one is then run.recorded.yaml."""
    path, flags = folder / "run.yaml", as_flags(settings)
    if files.is_present(path) and not is_recorded(path):
        path = folder / "run.recorded.yaml"
    text = _HEADING + f"# Where it says {UNKNOWN}, Python gave what no flag names.\n" * (UNKNOWN in flags.values())
    for name, value in flags.items():
        value = value[0] if name in ("data", "eval_data") and isinstance(value, list) and len(value) == 1 else value
        style = None if isinstance(value, list | dict) else False
        text += yaml.safe_dump(
            {_KEYS.get(name, name): value}, allow_unicode=True, sort_keys=False, default_flow_style=style, width=120
        )
    files.write_text(path, text)
