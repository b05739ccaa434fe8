"""From the flags given to the library's objects."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.errors import InputError

Flags = Mapping[str, Any]

MODEL_FLAGS, DATA_FLAGS = tuple(f.MODEL), tuple(f.DATA)
OBJECTIVE_FLAGS = tuple(
    name
    for name in (*f.OBJECTIVE, *f.ROLLOUTS)
    if name not in ("objective", "reward_weights", "teacher_quantize", "teacher_shard")
)


def chosen(flags: Flags, names: Iterable[str]) -> dict[str, Any]:
    return {name: flags[name] for name in names if name in flags}


def fields_of(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def train_config(flags: Flags) -> Any:
    return jl.TrainConfig(**chosen(flags, fields_of(jl.TrainConfig)))


def lora_settings(flags: Flags) -> dict[str, Any]:
    return chosen(flags, fields_of(jl.LoraConfig))


def lora_config(flags: Flags) -> Any:
    settings = lora_settings(flags)
    config = dataclasses.replace(jl.LoraConfig(r=f.RANK, target_modules="all-linear"), **settings)
    return dataclasses.replace(config, lora_alpha=settings.get("lora_alpha", 2 * config.r))


def start_devices(flags: Flags) -> None:
    """Call it before anything else that uses JAX."""
    if flags.get("devices") is not None:
        jl.parallel.use_cpu_devices(flags["devices"])
    if flags.get("reproducible"):
        jl.parallel.use_deterministic_kernels()
    job = chosen(flags, ("coordinator", "processes", "process_id", "timeout"))
    if job.keys() - {"timeout"} or flags.get("distributed"):
        jl.parallel.start_distributed(**job)
        if sys.modules["jax"].process_index():  # All processes have the same results, and the first prints them.
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def start_shards(flags: Flags) -> None:
    """For a command that uses several devices only to hold the model."""
    if not flags.get("shard") and (given := list(chosen(flags, f.SHARDED_ONLY))):
        raise InputError(f"--{given[0].replace('_', '-')} has no effect on this command without --shard.")
    start_devices(flags)


def with_base(flags: Flags) -> dict[str, Any]:
    """`flags` with the adapter's `source`, and with the base as it records it where they do not say."""
    if "adapter" not in flags and "model" in flags:
        return dict(flags)
    from jaxlora.inference.functions import names_a_function
    from jaxlora.inference.tuned import base_of, precision_of
    from jaxlora.lora.sources import find_source, is_value_function, is_whole_model
    from jaxlora.rl.matching import BUILT_IN

    folders = [each for each in flags.get("reward", ()) if not names_a_function(each) and each not in BUILT_IN]
    adapters = (each for each in folders if not (is_value_function(Path(each)) or is_whole_model(each)))
    given = flags.get("adapter") or next(adapters, None)
    if given is None and "adapter" not in flags:
        raise InputError("Give --model, or an --adapter that records its base.")
    found = find_source(given or "")
    base, revision = base_of(found, flags.get("model"), flags.get("revision"))
    known = {"model": base, "revision": revision, "source": found if "adapter" in flags else None}
    if "adapter" in flags or "model" not in flags:
        known |= precision_of(found, flags.get("dtype"), flags.get("quantize"))
    return dict(flags) | {key: x for key, x in known.items() if x is not None}


def sets_format(flags: Flags) -> bool:
    """Whether the flags or the adapter may ask for another format than the base's own."""
    return bool(chosen(flags, ("system", *f.TEMPLATE)) or flags["source"].tokenizer)


def model(flags: Flags) -> Any:
    options = chosen(flags, (*MODEL_FLAGS, "devices") if flags.get("shard") else MODEL_FLAGS)
    if options.get("quantize") == "none":
        del options["quantize"]
    return jl.load_model(flags["model"], **options)


def adapter(flags: Flags, base: Any, name: str = "adapter", *, reader: Any = None) -> Any:
    """With `reader`, the tokenizer of these flags, it has their format wherever they contradict its own."""
    if name not in flags:
        return None
    if name != "adapter" or "source" not in flags:
        return jl.load_adapter(flags[name], base)
    from jaxlora.inference.tuned import carrying
    from jaxlora.lora.folders import read_adapter

    found = read_adapter(flags["source"], base)
    is_changed = reader and flags["source"].format and chosen(flags, ("system", "chat", *f.TEMPLATE))
    return carrying(found, reader) if is_changed else found


def as_trained(flags: Flags) -> dict[str, Any]:
    """`flags` over the objective and the options for data that the adapter records."""
    if not (recorded := "source" in flags and flags["source"].format):
        return dict(flags)
    name = recorded.objective.get("name", "sft")
    # Metrics compare answers with references, which the data of these two does not have.
    chosen_name = flags.get("objective", "sft" if "metrics" in flags and name in ("kto", "grpo", "distill") else name)
    names = ("max_length", "overlong", "labels") if chosen_name == name else ()
    is_new_head = chosen_name != name and chosen_name in ("reward", "classify")
    reading = {} if is_new_head else chosen(recorded.reading, ("keep_reasoning", *names))
    share = chosen(recorded.objective, ["on_policy"]) if chosen_name == name else {}  # It says how data is read.
    return {**reading, **share, "objective": chosen_name, **flags}


def tokenizer(flags: Flags, *, required: bool = False) -> Any:
    """None for a model saved without one, which can still read records of token ids."""
    from jaxlora.data.text.vocabularies import has_tokenizer

    folder, found = Path(flags["model"]).expanduser(), flags.get("source")
    is_bare = (folder / "config.json").exists() and not has_tokenizer(folder)
    if is_bare and not required and not (found and found.tokenizer):
        return None
    options = chosen(flags, (*f.TEMPLATE, "add_tokens"))
    if found is None:
        return jl.load_tokenizer(flags["model"], revision=flags.get("revision"), **options).with_defaults(
            **chosen(flags, ("chat",))
        )
    from jaxlora.inference.tuned import tokenizer_of

    options |= chosen(flags, ("system", "chat"))
    return tokenizer_of(found, flags["model"], flags.get("revision"), **options)


def source(flags: Flags, paths: list[str] | None = None, *, to_train: bool = False) -> Any:
    """What --data names, or those of its `paths`. Only training takes the split "train" without being told to."""
    return _opened(paths or flags["data"], [flags.get(name) for name in f.SPLITS], to_train=to_train)


def eval_source(flags: Flags, paths: list[str] | None = None) -> Any:
    """What --eval-data and --eval-split name, or None."""
    paths, (split, subset) = paths or flags.get("eval_data"), map(flags.get, f.EVAL_SPLITS)
    if paths:
        return _opened(paths, [split, subset], to_train=False)
    if split and "data" in flags:
        sets = [path for path in flags["data"] if not os.path.isfile(path)] or flags["data"]
        return _opened(sets, [split, subset or flags.get("subset"), flags.get("data_revision")], to_train=False)
    if split or subset:
        raise InputError("Give --eval-data, or both --data and --eval-split.")
    return None


def _opened(paths: list[str], options: list[str | None], *, to_train: bool) -> Any:
    from jaxlora.data.read.splits import open_split

    given = paths[0] if len(paths) == 1 else [Path(path) for path in paths]
    return open_split(given, *options, default="train" if to_train else None)


def with_commits(flags: Flags) -> dict[str, Any]:
    """`flags` with each data set on the Hub at the commit that is about to be read, for the run to record."""
    from jaxlora.data.read.splits import is_on_hub, pinned

    found, commits = dict(flags), {}
    for name in chosen(flags, ("data", "eval_data", "eval_sets")):
        has_options, found[name] = bool(chosen(flags, (*f.SPLITS, *f.EVAL_SPLITS))), []
        for text in flags[name]:
            *label, path = text.split("=", name == "eval_sets")
            if path not in commits and is_on_hub(path, has_options):
                commits[path] = pinned(path, flags.get("data_revision") if name == "data" else None)
            found[name].append("=".join([*label, commits.get(path, path)]))
    return found


def data_options(flags: Flags) -> dict[str, Any]:
    options = chosen(flags, (*DATA_FLAGS, "objective"))
    if options.get("objective") == "distill" and (flags.get("on_policy", 1) < 1 or "metrics" in flags):
        del options["objective"]  # The records' answers are needed too.
    if "columns" in options:
        if wrong := [text for text in options["columns"] if "=" not in text]:
            raise InputError(f"--column is {wrong[0]!r}; write FIELD=NAME, such as --column question=Q.")
        options["columns"] = dict(text.split("=", 1) for text in options["columns"])
    return options


def training_data(flags: Flags, reader: Any) -> Any:
    if "weights" not in flags:
        return jl.load_data(source(flags, to_train=True), reader, **data_options(flags))
    weights, is_mixed = _numbers(flags, "weights", "data"), not all(map(os.path.isfile, flags["data"]))
    # The flags for a split are for those of the sources that have splits.
    each = [x if is_mixed and os.path.isfile(x) else source(flags, [x], to_train=True) for x in flags["data"]]
    return jl.mix_data([jl.load_data(one, reader, **data_options(flags)) for one in each], weights)


def validation_data(flags: Flags, reader: Any) -> Any:
    """The paths given under one name make one set."""
    sets: dict[str, list[str]] = {}
    for text in flags.get("eval_sets", ()):
        name, _, path = text.partition("=")
        if not path:
            raise InputError(f"--eval-set is {text!r}; write NAME=PATH, such as --eval-set maths=maths.jsonl.")
        sets.setdefault(name, []).append(path)
    if sets:
        return {name: jl.load_data(eval_source(flags, x), reader, **data_options(flags)) for name, x in sets.items()}
    found = eval_source(flags)
    return None if found is None else jl.load_data(found, reader, **data_options(flags))


def objective(flags: Flags, trained: Any = None) -> Any:
    """The objective that the flags name. Settings that they leave out are those of `trained`, if it is given."""
    name = flags.get("objective", "sft")
    from jaxlora.objectives.named import OBJECTIVES, resolve  # It imports JAX.

    default, settings = trained or resolve(name), chosen(flags, OBJECTIVE_FLAGS)
    if foreign := sorted(settings.keys() - set(fields_of(default))):
        owners = " or ".join(owner for owner, kind in OBJECTIVES.items() if foreign[0] in fields_of(kind))
        flag = "class" if foreign[0] == "classes" else foreign[0].replace("_", "-")
        raise InputError(f"--{flag} belongs to --objective {owners}, and the objective is {name}.")
    if "reward" in flags or "reward_weights" in flags:
        settings["reward"] = _weighted(flags)
    options = {name.removeprefix("teacher_"): x for name, x in chosen(flags, f.TEACHER).items()}
    if "teacher" in options:
        settings["teacher"] = jl.objectives.Teacher(options.pop("teacher"), **options)
    elif options:
        raise InputError(f"--teacher-{next(iter(options))} needs --teacher.")
    elif name == "distill" and default.teacher is None:
        raise InputError("--objective distill needs --teacher: a model, or an adapter for the student's base.")
    return dataclasses.replace(default, **settings)


def with_rewards(objective: Any, flags: Flags) -> Any:
    """`objective` with its value functions read, which uses JAX and so must wait until the devices are set up."""
    return dataclasses.replace(objective, reward=rewards(flags)) if "reward" in flags else objective


def rewards(flags: Flags) -> list[tuple[Any, float]]:
    from jaxlora.lora.sources import is_value_function

    return [
        (jl.OnlineValueFunction.load(given) if is_value_function(Path(given).expanduser()) else given, weight)
        for given, weight in _weighted(flags)
    ]


def _weighted(flags: Flags) -> list[tuple[str, float]]:
    given = flags.get("reward", [])
    weights = _numbers(flags, "reward_weights", "reward") if "reward_weights" in flags else [1.0] * len(given)
    return list(zip(given, weights, strict=True))


def _numbers(flags: Flags, name: str, each: str) -> list[float]:
    """The flag `name`, which holds a number for each of another."""
    try:
        numbers = [float(number) for number in flags[name].replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) != len(flags.get(each, ())) or not numbers:
        flag = f"--{name.replace('_', '-')}"
        raise InputError(f"{flag} is {flags[name]!r}; give a number for each --{each}, as in {flag} 3,1.")
    return numbers
