"""`--config`: taking back the settings.json of an earlier run, and recording what only the command knows."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli.loading import DATA_FLAGS, OBJECTIVE_FLAGS, Flags, chosen, fields_of
from jaxlora.errors import InputError, check_choice, logger, suggest

VALIDATION = {"eval_data": "--eval-data", "eval_sets": "--eval-set", "eval_fraction": "--eval-fraction"}
_PATHS = ("data", "eval_data", "adapter", "chat_template", "teacher")
SEEDS = ("split_seed", "adapter_seed")  # Python can give these apart from the run's own seed.
# With another value of one of these, the data is meant to differ from the recorded run's.
_SHAPING = (*DATA_FLAGS, *VALIDATION, "weights", "chat_template", "chat_template_kwargs", "add_tokens", "seed")
_SHAPING += ("max_image_tokens", "model", "revision", "adapter", "objective", *f.SPLITS, *f.EVAL_SPLITS)
_LISTS = ("data", "eval_data", "eval_sets", "columns", "metrics", "add_tokens", "reward", "classes", "tools")
_WEIGHTS = ("weights", "reward_weights")  # Each is one text, such as "3,1".
_TEXTS = ("model", "revision", "adapter", "objective", "chat_template", "encoding", "text_as", "teacher", *_WEIGHTS)
_PATTERNS = ("rank_pattern", "alpha_pattern")
_FOR_THE_RECORD = ("steps", "metrics", "branch", "inputs")  # Parts of settings.json that set no flag.
# A flag on the command line also displaces these recorded ones.
_RIVALS = {"steps": ["epochs"], "epochs": ["steps"], "data": ["weights"], "reward": ["reward_weights"]} | {
    key: [*VALIDATION, *f.EVAL_SPLITS] for key in VALIDATION
}
_RIVALS |= {"eval_split": ["eval_fraction"], "report_to": ["tensorboard"], "seed": ["adapter_seed"]}


def _noted() -> tuple[str, ...]:
    """The flags that a run's settings hold nowhere else. It is a function so that --help does not import NumPy."""
    elsewhere = ("model", "objective", *fields_of(jl.TrainConfig), *f.LORA, *f.UNRECORDED)
    return *(name for name in f.TRAIN if name not in elsewhere), *SEEDS


def notes(flags: Flags) -> dict[str, Any]:
    """The flags that `train` does not record by itself. Paths are absolute, to be found from any folder."""
    from jaxlora.data.read.splits import is_on_hub
    from jaxlora.runs.config_file import FROM_COMMAND

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [each if is_on_hub(each, False) else os.path.abspath(os.path.expanduser(each)) for each in value]
        return os.path.abspath(value) if os.path.exists(value) else value

    noted = {name: absolute(value) if name in _PATHS else value for name, value in chosen(flags, _noted()).items()}
    if sets := [text.split("=", 1) for text in flags.get("eval_sets", ())]:
        noted["eval_sets"] = [f"{name}={absolute([path])[0]}" for name, path in sets]
    for key in chosen(flags, ("metrics", "reward", "tools", "environment")):
        split = [text.rpartition(":") for text in ([flags[key]] if key == "environment" else flags[key])]
        noted[key] = [f"{absolute([file])[0]}:{name}" if file else absolute(name) for file, _, name in split]
        noted[key] = noted[key][0] if key == "environment" else noted[key]
    return noted | {FROM_COMMAND: True}


def for_branch(flags: Flags) -> dict[str, Any]:
    """A branch takes its settings from the run that it leaves or, once it has begun, from its own folder."""
    own, source = Path(flags["out"]).expanduser(), Path(flags["branch_from"]).expanduser().resolve()
    places = [source, source.parent.parent] if source.parent.name == "checkpoints" else [source]
    places += [own] if not source.exists() else []
    found = next((place for place in places if (place / "settings.json").is_file()), None)
    if found is None and "config" not in flags:
        raise InputError(f"--branch-from is {source}, which is neither a run's folder nor a checkpoint in one.")
    return {"config": str(found), **flags}


def _read(flags: Flags) -> tuple[Path, dict[str, Any]]:
    from jaxlora.storage.files import read_json

    path = Path(flags["config"]).expanduser()
    path = path / "settings.json" if path.is_dir() else path
    return path, read_json(path)


def with_recorded(flags: Flags) -> dict[str, Any]:
    """The settings in the file that `--config` names, as flags, under those on the command line."""
    path, settings = _read(flags)
    try:
        recorded = _as_flags(settings, flags, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if path.name == "settings.json" and path.with_name("metrics.jsonl").exists():
        recorded["out"] = str(path.parent)  # The recorded path may be relative, and a run can be moved or copied.
    return over(recorded, flags)


def over(recorded: Flags, flags: Flags) -> dict[str, Any]:
    """`flags`, with the settings of a file that they neither give nor displace."""
    displaced = [rival for name, rivals in _RIVALS.items() if name in flags for rival in rivals]
    displaced += ["revision"] if flags.get("model", recorded.get("model")) != recorded.get("model") else []
    displaced += ["public"] if flags.get("push_to_hub", named := recorded.get("push_to_hub")) != named else []
    displaced += f.TEACHER if flags.get("teacher", recorded.get("teacher")) != recorded.get("teacher") else []
    if any(map(os.path.isfile, flags.get("data", ()))):
        displaced += [*f.SPLITS, *(() if chosen(recorded, VALIDATION) else f.EVAL_SPLITS)]
    if flags.get("objective", (name := recorded.get("objective", "sft"))) != name:
        displaced += [*OBJECTIVE_FLAGS, *f.TEACHER, "reward_weights"]
    if "adapter" in flags:  # It brings its own.
        displaced += fields_of(jl.LoraConfig)
    kept = {name: value for name, value in recorded.items() if name not in displaced}
    return _with_experts_as_asked(kept, flags) | dict(flags)


def split(data: Any, flags: Flags, seed: int) -> tuple[Any, Any]:
    """Hold out `--eval-fraction`. A run that began with one record's examples on both sides goes on with that split."""
    parts = data.split(flags["eval_fraction"], seed=seed)
    with contextlib.suppress(InputError):
        _, settings = _read({"config": flags["config" if "branch_from" in flags else "out"]})
        began_with = _section(settings, "fingerprints").get("training_data")
        if began_with not in (None, parts[0].fingerprint):
            apart = data.split(flags["eval_fraction"], seed=seed, whole_records=False)
            return apart if apart[0].fingerprint == began_with else parts
    return parts


def note_other_data(typed: Flags, flags: Flags, data: Any, eval_data: Any) -> None:
    """Warn if a new run from recorded settings gets other data, although no flag that was `typed` asks for that."""
    from jaxlora.training.inputs import data_hashes

    path, settings = _read(typed)
    if chosen(typed, _SHAPING) or Path(flags["out"]).expanduser().resolve() == path.parent.resolve():
        return
    inputs, noted = _section(settings, "inputs"), _section(settings, "notes")
    has_path = "data" in noted or "data" in _section(inputs, "flags")
    if "data" in typed and has_path:
        return
    old = _section(inputs, "hashes")
    if not old and "classes" not in flags:
        old = {"training data": _section(settings, "fingerprints").get("training_data")}
    if changed := [name for name, found in data_hashes(data, eval_data).items() if old.get(name) not in (None, found)]:
        cause = "A file has changed since" if has_path else "The records differ"
        logger.warning(
            "The %s is not that of the run in %s. %s, or that run read it with options or a version that these "
            "settings do not give.",
            " and the ".join(changed),
            path.parent,
            cause,
        )


def _of_a_script(settings: dict[str, Any], flags: Flags, folder: Path) -> dict[str, Any]:
    """The flags that stand for what a run's own Python gave to `load_model`, `load_tokenizer` and `load_data`."""
    from jaxlora.data.dataset import in_order
    from jaxlora.lora.chat_format import read_format
    from jaxlora.lora.sources import RUN_TOKENIZER

    if inputs := _section(settings, "inputs"):
        for name, what in _section(inputs, "not_recorded").items():
            if not chosen(flags, VALIDATION if name in VALIDATION else [name]):
                flag = VALIDATION.get(name, f"--{name.removesuffix('s')}")
                logger.warning("That run was made in Python, and does not record %s. Give %s.", what, flag)
        found = chosen(_section(inputs, "flags"), _noted())
        can_measure = chosen({**found, **flags}, VALIDATION)
        return {name: value for name, value in found.items() if name != "metrics" or can_measure}
    chat_format = read_format(folder / RUN_TOKENIZER) if "format" in settings else None
    known = {name: getattr(chat_format, name, None) for name in ("system", "chat", "chat_template_kwargs")}
    if chat_format and (classes := list(chat_format.classes)) != in_order(classes):
        known["classes"] = classes
    return {name: value for name, value in known.items() if value}


def _as_flags(settings: dict[str, Any], flags: Flags, folder: Path) -> dict[str, Any]:
    from jaxlora.runs.config_file import FROM_COMMAND

    sections = ("model", "objective", "lora", "train", "notes")
    extras = _FOR_THE_RECORD if "format" in settings else ()
    _check_known("The file", settings, (*sections, "format", "version", "versions", "fingerprints", *extras))
    check_choice("format", settings.get("format", "jaxlora run"), ["jaxlora run"])
    if settings.get("version", 1) != 1:
        raise InputError(f"Its version is {settings['version']!r}, and this jaxlora reads version 1. Upgrade jaxlora.")
    objective, lora, train, noted = (_section(settings, name) for name in sections[1:])
    _check_known("objective", objective, ("name", *OBJECTIVE_FLAGS))
    _check_known("lora", lora, fields_of(jl.LoraConfig))
    _check_known("train", train, fields_of(jl.TrainConfig))
    if "format" not in settings:  # A script's notes are its own business; a file written by hand has no such excuse.
        _check_known("notes", noted, (*_noted(), FROM_COMMAND))
    if _section(settings, "fingerprints").get("optimizer"):
        raise InputError("That run had its own optimizer, and the command has only AdamW. Run it from Python.")

    name = objective.pop("name", None) or "sft"
    found = {} if "data" in noted else _of_a_script(settings, flags, folder)
    found |= chosen(noted, _noted()) | {"model": settings.get("model"), "objective": name} | objective
    if found.get("adapter"):  # The adapter brings its own.
        is_off = lora.get("trainable_token_indices") == []
        lora = chosen(lora, ["lora_dropout", *["trainable_token_indices"] * is_off])
    else:
        lora |= chosen(noted, ["trainable_token_indices"])  # As it was before training added rows.
    if lora.get("task_type") == "SEQ_CLS":  # The reward objective adds its head again.
        del lora["task_type"]
    found = {key: value for key, value in found.items() if value is not None} | lora | train
    for key, value in chosen(found, (*_TEXTS, "environment")).items():
        if not isinstance(value, str):
            raise InputError(f"{key} is {value!r}; it must be text.")
    for key, value in chosen(found, _LISTS).items():
        found[key] = value if isinstance(value, list) else [value]
        if not found[key] or not all(isinstance(each, str) for each in found[key]):
            raise InputError(f"{key} is {value!r}; it must be text or a list of texts.")
    return found


def _with_experts_as_asked(lora: dict[str, Any], flags: Flags) -> dict[str, Any]:
    """A run records the experts that its targets meant, with their rank and alpha. New flags mean others."""
    key = r".*\.gate_up_proj"
    if not all(isinstance(lora.get(name), dict) and key in lora[name] for name in _PATTERNS):
        return lora
    from jaxlora.models.default_lora import EXPERT_PATTERNS

    ranks, alphas = dict(lora["rank_pattern"]), dict(lora["alpha_pattern"])
    if ranks.keys() >= set(EXPERT_PATTERNS) and chosen(flags, ("r", "lora_alpha", "use_rslora", "target_modules")):
        ranks, alphas = ({name: each[name] for name in each if name not in EXPERT_PATTERNS} for each in (ranks, alphas))
        lora = lora | {"divides_rank": "target_modules" not in flags}
    if "target_modules" in flags:
        del ranks[key], alphas[key]
        lora = lora | {"target_parameters": None}
    else:
        ranks |= {key: 2 * flags["r"]} if "r" in flags else {}
        alphas |= {key: 2 * flags["lora_alpha"]} if "lora_alpha" in flags else {}
    return lora | {"rank_pattern": ranks, "alpha_pattern": alphas}


def with_default_targets(lora: Any, flags: Flags, model: Any) -> Any:
    """`lora`, with its rank divided among the experts if no flag names targets, unless the run began otherwise."""
    from jaxlora.models.default_lora import EXPERT_PATTERNS, default_lora
    from jaxlora.runs.checkpoints import kept_steps

    if not flags.get("divides_rank", not chosen(flags, ("target_modules", "target_parameters", *_PATTERNS))):
        return lora
    with contextlib.suppress(InputError):
        path, settings = _read({"config": flags["out"]})
        began_with = _section(_section(settings, "lora"), "rank_pattern")
        if EXPERT_PATTERNS[0] not in began_with and kept_steps(path.with_name("checkpoints")):
            return lora
    divided = default_lora(model.config, lora)
    return dataclasses.replace(lora, **{name: {**getattr(divided, name), **getattr(lora, name)} for name in _PATTERNS})


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    value = settings.get(name) or {}
    if not isinstance(value, dict):
        raise InputError(f"{name} is {value!r}; it must be a JSON object, as in a run's settings.json.")
    return dict(value)


def _check_known(where: str, values: dict[str, Any], known: Iterable[str]) -> None:
    for name in values:
        if name not in known:
            raise InputError(f"{where} has the unknown field {name!r}.{suggest(name, known)}")
