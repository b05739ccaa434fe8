"""`jaxlora train`. Parameters have the names of the config fields that they set."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading, recorded
from jaxlora.cli.flags import option
from jaxlora.cli.loading import Flags, chosen
from jaxlora.errors import InputError

_RANK = 16
_INTERRUPTED = 130

logger = logging.getLogger("jaxlora")


def train(
    context: typer.Context,
    model: Annotated[str | None, option(f"{f.MODEL_HELP} Required.")] = None,
    data: Annotated[list[str] | None, option(f"{f.DATA_HELP} Required.")] = None,
    out: Annotated[str | None, option("The folder for adapter/, checkpoints/ and metrics.jsonl. Required.")] = None,
    config: Annotated[str | None, option("A run's settings.json, for every flag that is left out.")] = None,
    objective: f.Objective = None,
    adapter: Annotated[str | None, option("An adapter to start from, in place of a new one.")] = None,
    # How long and how fast.
    steps: Annotated[int | None, option("How many updates to make, in place of --epochs.")] = None,
    epochs: Annotated[float | None, option("Passes over the data. Default: 1.")] = None,
    batch_size: f.BatchSize = None,
    learning_rate: Annotated[float | None, option("The learning rate. Default: 2e-4.", "--lr")] = None,
    schedule: Annotated[str | None, option("constant (default), cosine or linear.")] = None,
    warmup: Annotated[float | None, option("A number of steps or, below 1, a share of the run. Default: 0.")] = None,
    weight_decay: Annotated[float | None, option("AdamW's weight decay. Default: 0.")] = None,
    max_grad_norm: Annotated[float | None, option("Clip the gradient to this norm. Default: 1.")] = None,
    lr_ratio: Annotated[float | None, option("LoRA+: how many times faster B learns. Default: 1.")] = None,
    seed: Annotated[int | None, option("For the new adapter, the data's order and dropout. Default: 0.")] = None,
    shuffle: Annotated[bool | None, option("Default: shuffle each epoch.", "--shuffle/--no-shuffle")] = None,
    # The adapter.
    r: Annotated[int | None, option(f"The adapter's rank. Default: {_RANK}.", "--rank")] = None,
    lora_alpha: Annotated[float | None, option("Default: twice the rank.", "--alpha")] = None,
    target_modules: Annotated[
        str | None, option("Names such as q_proj,v_proj, a regular expression, or all-linear (default).", "--targets")
    ] = None,
    lora_dropout: Annotated[float | None, option("Dropout on the adapter's input. Default: 0.", "--dropout")] = None,
    use_dora: Annotated[bool | None, option("Train a magnitude too (DoRA).", "--dora/--no-dora")] = None,
    use_rslora: Annotated[bool | None, option("Scale by alpha / sqrt(rank).", "--rslora/--no-rslora")] = None,
    loss: f.Loss = None,
    beta: f.Beta = None,
    gamma: f.Gamma = None,
    center: f.Center = None,
    # The data.
    max_length: f.MaxLength = None,
    overlong: f.Overlong = None,
    labels: f.Labels = None,
    columns: f.Columns = None,
    system: f.System = None,
    chat: f.Chat = None,
    chat_template: f.ChatTemplate = None,
    chat_template_kwargs: f.ChatTemplateKwargs = None,
    keep_reasoning: f.KeepReasoning = None,
    skip_bad: f.SkipBad = None,
    encoding: f.Encoding = None,
    text_as: f.TextAs = None,
    # Validation and what is kept.
    eval_data: f.EvalData = None,
    eval_fraction: Annotated[float | None, option("Hold out this share of --data for validation.")] = None,
    eval_every: Annotated[int | None, option("Steps between evaluations. Default: each epoch.")] = None,
    patience: Annotated[int | None, option("Stop after this many evaluations with no improvement.")] = None,
    save_every: Annotated[int | None, option("Steps between checkpoints. Default: every five minutes.")] = None,
    keep: Annotated[int | None, option("How many checkpoints to keep. Default: 3.")] = None,
    tensorboard: Annotated[bool | None, option("Log to OUT/tensorboard.", "--tensorboard/--no-tensorboard")] = None,
    progress: Annotated[bool | None, option("Default: show a bar.", "--progress/--no-progress")] = None,
    # Memory and devices.
    revision: f.Revision = None,
    dtype: f.Dtype = None,
    quantize: f.Quantize = None,
    remat: Annotated[str | None, option("What the backward pass recomputes: none, matmuls or full.")] = None,
    row_length: Annotated[int | None, option("Tokens in a packed row. Default: automatic.")] = None,
    rows_per_device: Annotated[int | None, option("Rows in a micro-batch. Default: automatic.")] = None,
    devices: f.Devices = None,
    reproducible: Annotated[
        bool | None, option("The same bits on any number of devices.", "--reproducible/--no-reproducible")
    ] = None,
    all_reduce: Annotated[str | None, option("How gradients are summed: xla (default) or ring.")] = None,
    distributed: Annotated[bool, option("Join the job that the environment describes.", "--distributed")] = False,
    coordinator: Annotated[str | None, option("Where process 0 listens.", metavar="HOST:PORT")] = None,
    processes: Annotated[int | None, option("How many processes the job has.")] = None,
    process_id: Annotated[int | None, option("This process's number, from 0.")] = None,
    timeout: Annotated[int | None, option("Seconds until a silent peer ends the job. Default: 60.")] = None,
) -> None:
    """Train an adapter. The same command again resumes the run."""
    flags = f.given(context)
    if target_modules is not None:
        flags["target_modules"] = _targets(target_modules)
    if lora_alpha is not None and lora_alpha.is_integer():
        flags["lora_alpha"] = int(lora_alpha)  # PEFT's field is an int, and some readers insist.
    if config is not None:
        flags = recorded.with_recorded(flags)
    if missing := [f"--{name}" for name in ("model", "data", "out") if not flags.get(name)]:
        raise InputError(f"train needs {' and '.join(missing)}.")
    run = _run(flags)
    if run.status == "interrupted":
        raise typer.Exit(_INTERRUPTED)
    logger.info("%r\nThe adapter is in %s.", run, Path(flags["out"]) / "adapter")


def _targets(text: str) -> str | list[str]:
    if text.lower() != "all-linear" and re.fullmatch(r"[\w.,\s]+", text):
        return text.replace(",", " ").split()
    return text


def _run(flags: Flags) -> Any:
    # Whatever can be refused without the weights is refused before they are fetched.
    settings = jl.TrainConfig(**chosen(flags, recorded.fields_of(jl.TrainConfig)))
    objective, lora = loading.objective(flags), chosen(flags, recorded.fields_of(jl.LoraConfig))
    config = dataclasses.replace(jl.LoraConfig(r=_RANK, target_modules="all-linear"), **lora)
    if "eval_data" in flags and "eval_fraction" in flags:
        raise InputError("Both --eval-data and --eval-fraction are set; give one of them.")
    loading.start_devices(flags)
    tokenizer = loading.tokenizer(flags)
    data, eval_data = loading.data(flags, tokenizer), loading.data(flags, tokenizer, "eval_data")
    if "eval_fraction" in flags:
        data, eval_data = data.split(flags["eval_fraction"], seed=settings.seed)
    logger.info("%r", data)

    model = loading.model(flags)
    if "adapter" in flags:
        adapter = _continued(loading.adapter(flags, model), lora)
    else:
        config = dataclasses.replace(config, lora_alpha=lora.get("lora_alpha", 2 * config.r))
        adapter = jl.init_adapter(model, config, seed=settings.seed)
    notes = recorded.notes(flags)
    return jl.train(model, adapter, data, settings, objective=objective, eval_data=eval_data, notes=notes)


def _continued(adapter: Any, lora: Flags) -> Any:
    """A loaded adapter. Only its dropout can change; other flags must agree with what it is."""
    wanted = dataclasses.replace(adapter, config=dataclasses.replace(adapter.config, **lora))
    if (wanted.targets, wanted.config.use_dora) != (adapter.targets, adapter.config.use_dora):
        raise InputError(
            f"--adapter is {adapter!r}, and training cannot change its shape or scale. "
            "Leave out --rank, --alpha, --targets, --dora and --rslora."
        )
    config = dataclasses.replace(adapter.config, lora_dropout=wanted.config.lora_dropout)
    return dataclasses.replace(adapter, config=config)
