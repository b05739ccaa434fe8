"""`jaxlora train`."""

import dataclasses
from pathlib import Path
from typing import Any

import typer

import jaxlora as jl
from jaxlora.cli import config_file, loading, recorded, shipping
from jaxlora.cli import flags as f
from jaxlora.cli.loading import Flags
from jaxlora.errors import InputError, logger

_INTERRUPTED = 130


@f.taking(f.TRAIN)
def train(context: typer.Context) -> None:
    """Train an adapter. The same command again resumes the run."""
    flags = typed = f.given(context)
    is_whole = False  # A branch's own file leaves out its defaults, which its parent's settings must not fill in.
    if config_file.is_yaml(path := flags.get("config", "")):
        flags, typed = config_file.with_file(flags, context)
        is_whole = "branch_from" not in typed and config_file.was_recorded(path)
    if "branch_from" in flags:
        if "out" not in flags:
            raise InputError("--branch-from needs --out, a new folder for the branch.")
        flags = typed = recorded.for_branch(flags)
    if "config" in flags and not is_whole:
        flags = recorded.with_recorded(flags)
    if (train_tokens := flags.pop("train_tokens", None)) is not None:
        flags["trainable_token_indices"] = None if train_tokens else []
    needed = ("data", "out") if flags.get("adapter") else ("model", "data", "out")
    if missing := [f"--{name}" for name in needed if not flags.get(name)]:
        raise InputError(f"train needs {' and '.join(missing)}.")
    shipping.check_flags(flags)
    run, model = _run(flags, typed)
    if run.status == "interrupted":
        raise typer.Exit(_INTERRUPTED)
    from jaxlora.lora.portable import serving_advice  # It imports JAX.

    advice = None if "gguf" in flags else serving_advice(run.adapter, Path(flags["out"]) / "adapter")
    logger.info("%r\n%s%s", run, _where(run, Path(flags["out"])), f" {advice}" if advice else "")
    shipping.finish_run(flags, model, run.adapter)


def _where(run: Any, out: Path) -> str:
    from jaxlora.runs.checkpoints import step_path  # It imports JAX.

    found = f"The adapter of step {run.adapter_step} is in {out / 'adapter'}."
    if run.best_step in (None, run.adapter_step) or run.best_step not in run.checkpoints:
        return found
    return (
        f"{found} Step {run.best_step} did best on the validation data. To use that one, give --adapter "
        f"{step_path(out, run.best_step)}. With --best-metric loss, a run's result is its best step."
    )


def _run(flags: Flags, typed: Flags) -> tuple[Any, Any]:
    """The run, and its base."""
    # Whatever can be refused without the weights is refused before they are fetched.
    settings, objective, config = loading.train_config(flags), loading.objective(flags), loading.lora_config(flags)
    if len(given := [spelt for name, spelt in recorded.VALIDATION.items() if name in flags]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are set; give one of them.")
    if "eval_fraction" in flags and "eval_split" in flags:
        raise InputError("Both --eval-fraction and --eval-split are set; give one of them.")
    loading.start_devices(flags)
    flags = loading.with_commits(loading.with_base(flags))
    tokenizer = loading.tokenizer(flags)
    if "teacher" in flags:
        objective.teacher.check_tokens(tokenizer)
    data, eval_data = loading.training_data(flags, tokenizer), loading.validation_data(flags, tokenizer)
    if "eval_fraction" in flags:
        data, eval_data = recorded.split(data, flags, flags.get("split_seed", settings.seed))
    logger.info("%r", data)
    if "config" in typed:
        recorded.note_other_data(typed, flags, data, eval_data)

    model = loading.model(flags)
    if "adapter" in flags:
        adapter = _continued(loading.adapter(flags, model), loading.lora_settings(flags))
    else:
        seed = flags.get("adapter_seed", settings.seed)
        adapter = jl.init_adapter(model, recorded.with_default_targets(config, flags, model), seed=seed)
    options = loading.chosen(flags, ("metrics", "branch_from"))
    options["notes"] = recorded.notes(flags)
    objective = loading.with_rewards(objective, flags)
    shipping.check_run(flags, model, adapter, data)
    return jl.train(model, adapter, data, settings, objective=objective, eval_data=eval_data, **options), model


def _continued(adapter: Any, lora: Flags) -> Any:
    """A loaded adapter. Only its dropout can change; other flags must agree with what it is."""
    if own := adapter.config.trainable_token_indices:
        lora = {**lora, "trainable_token_indices": own}
    wanted = dataclasses.replace(adapter, config=dataclasses.replace(adapter.config, **lora))
    adds_vision = lora.get("adapt_vision") and not adapter.adapts_tower
    if adds_vision or (wanted.targets, wanted.config.use_dora) != (adapter.targets, adapter.config.use_dora):
        raise InputError(
            f"--adapter is {adapter!r}, and training cannot change its shape or scale. "
            "Leave out --rank, --alpha, --targets, --adapt-vision, --dora and --rslora."
        )
    from jaxlora.lora.chat_format import format_of, with_format  # It imports JAX.

    config = dataclasses.replace(adapter.config, **loading.chosen(lora, ("lora_dropout", "trainable_token_indices")))
    return with_format(dataclasses.replace(adapter, config=config), format_of(adapter))
