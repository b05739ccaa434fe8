"""`jaxlora train`. Flags are listed under the names of the config fields that they set."""

import dataclasses
from pathlib import Path
from typing import Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading, recorded
from jaxlora.cli.flags import flag, switch
from jaxlora.cli.loading import Flags
from jaxlora.errors import InputError, logger

_INTERRUPTED = 130
_RUN = {
    "model": flag(str, f"{f.MODEL_HELP} Required, unless --adapter records it."),
    "data": flag(list[str], f"{f.DATA_HELP} Required."),
    "weights": flag(str, "Each --data's share of the examples, such as 3,1. Default: by size."),
    "out": flag(str, "The folder for adapter/, checkpoints/ and metrics.jsonl. Required."),
    "config": flag(str, "A run's settings.json, for every flag that is left out."),
    "adapter": flag(str, "An adapter to start from, in place of a new one."),
    "branch_from": flag(
        str, "A run or a checkpoint to go on from in a new --out, with its settings and optimiser state."
    ),
    "add_tokens": f.AddTokens,
    "train_tokens": switch("Default: train an end token that the base never learnt.", "train-tokens"),
    # How long and how fast.
    "steps": flag(int, "How many updates to make, in place of --epochs."),
    "epochs": flag(float, "Passes over the data. Default: 1."),
    "batch_size": f.BatchSize,
    "learning_rate": flag(float, "The learning rate. Default: 2e-4.", "--lr"),
    "schedule": flag(str, "constant (default), cosine or linear."),
    "warmup": flag(float, "A number of steps or, below 1, a share of the run. Default: 0."),
    "weight_decay": flag(float, "AdamW's weight decay. Default: 0."),
    "max_grad_norm": flag(float, "Clip the gradient to this norm. Default: 1."),
    "lr_ratio": flag(float, "LoRA+: how many times faster B learns. Default: 1."),
    "seed": flag(int, "For the new adapter, the data's order and dropout. Default: 0."),
    "shuffle": switch("Default: shuffle each epoch.", "shuffle"),
    # Validation and what is kept.
    "eval_data": f.EvalData,
    "eval_sets": flag(
        list[str], "A validation set with a loss of its own. Repeatable.", "--eval-set", metavar="NAME=PATH"
    ),
    "eval_fraction": flag(float, "Hold out this share of --data for validation."),
    "eval_every": flag(int, "Steps between evaluations. Default: each epoch."),
    "patience": flag(int, "Stop after this many evaluations with no improvement."),
    "metrics": f.Metrics,
    "best_metric": flag(str, "The metric that chooses the adapter to keep and drives --patience. Default: the loss."),
    "greater_is_better": flag(
        bool,
        "Which way --best-metric is better. Needed for a metric of your own.",
        "--greater-is-better/--less-is-better",
    ),
    "eval_max_new_tokens": f.AnswerLength,
    "eval_temperature": f.AnswerTemperature,
    "eval_samples": f.AnswerCount,
    "save_every": flag(int, "Steps between checkpoints. Default: every five minutes."),
    "keep": flag(int, "How many checkpoints to keep. Default: 3."),
    "tensorboard": switch("Log to OUT/tensorboard.", "tensorboard"),
    "progress": switch("Default: show a bar.", "progress"),
    "devices": f.Devices,
    "hang_timeout": flag(
        float, "Seconds until a device, peer or reward that hangs ends the run. Default: 1800; none on a lone CPU."
    ),
    "all_reduce": flag(str, "How gradients are summed: xla (default) or ring."),
}


@f.taking(_RUN, f.OBJECTIVE, f.ROLLOUTS, f.LORA, f.DATA, f.TEMPLATE, f.MODEL, f.ROWS, f.JOB)
def train(context: typer.Context) -> None:
    """Train an adapter. The same command again resumes the run."""
    flags = f.given(context)
    if "branch_from" in flags:
        if "out" not in flags:
            raise InputError("--branch-from needs --out, a new folder for the branch.")
        flags = recorded.for_branch(flags)
    typed = flags
    if "config" in flags:
        flags = recorded.with_recorded(flags)
    if (train_tokens := flags.pop("train_tokens", None)) is not None:
        flags["trainable_token_indices"] = None if train_tokens else []
    needed = ("data", "out") if flags.get("adapter") else ("model", "data", "out")
    if missing := [f"--{name}" for name in needed if not flags.get(name)]:
        raise InputError(f"train needs {' and '.join(missing)}.")
    run = _run(flags, typed)
    if run.status == "interrupted":
        raise typer.Exit(_INTERRUPTED)
    from jaxlora.lora.portable import serving_advice  # It imports JAX.

    advice = serving_advice(run.adapter, Path(flags["out"]) / "adapter")
    logger.info("%r\n%s%s", run, _where(run, Path(flags["out"])), f" {advice}" if advice else "")


def _where(run: Any, out: Path) -> str:
    from jaxlora.runs.checkpoints import step_path  # It imports JAX.

    found = f"The adapter of step {run.adapter_step} is in {out / 'adapter'}."
    if run.best_step in (None, run.adapter_step) or run.best_step not in run.checkpoints:
        return found
    return (
        f"{found} Step {run.best_step} did best on the validation data. To use that one, give --adapter "
        f"{step_path(out, run.best_step)}. With --best-metric loss, a run's result is its best step."
    )


def _run(flags: Flags, typed: Flags) -> Any:
    # Whatever can be refused without the weights is refused before they are fetched.
    settings, objective, config = loading.train_config(flags), loading.objective(flags), loading.lora_config(flags)
    if len(given := [spelt for name, spelt in recorded.VALIDATION.items() if name in flags]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are set; give one of them.")
    loading.start_devices(flags)
    flags = loading.with_base(flags)
    tokenizer = loading.tokenizer(flags)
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
        adapter = jl.init_adapter(model, recorded.with_default_targets(config, flags, model), seed=settings.seed)
    options = loading.chosen(flags, ("metrics", "branch_from"))
    options["notes"] = recorded.notes(flags)
    return jl.train(
        model, adapter, data, settings, objective=loading.with_rewards(objective, flags), eval_data=eval_data, **options
    )


def _continued(adapter: Any, lora: Flags) -> Any:
    """A loaded adapter. Only its dropout can change; other flags must agree with what it is."""
    if own := adapter.config.trainable_token_indices:
        lora = {**lora, "trainable_token_indices": own}
    wanted = dataclasses.replace(adapter, config=dataclasses.replace(adapter.config, **lora))
    if (wanted.targets, wanted.config.use_dora) != (adapter.targets, adapter.config.use_dora):
        raise InputError(
            f"--adapter is {adapter!r}, and training cannot change its shape or scale. "
            "Leave out --rank, --alpha, --targets, --dora and --rslora."
        )
    from jaxlora.lora.chat_format import format_of, with_format  # It imports JAX.

    config = dataclasses.replace(adapter.config, **loading.chosen(lora, ("lora_dropout", "trainable_token_indices")))
    return with_format(dataclasses.replace(adapter, config=config), format_of(adapter))
