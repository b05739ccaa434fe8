"""`jaxlora plan`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import config_file, loading
from jaxlora.cli import flags as f
from jaxlora.cli.flags import option
from jaxlora.display import printable
from jaxlora.errors import InputError


@f.taking(f.OBJECTIVE, f.ROLLOUTS, f.LORA, f.DATA, f.SPLITS, f.EVAL_SPLITS, f.TEMPLATE, f.MODEL, f.ROWS)
def plan(
    context: typer.Context,
    model: Annotated[str | None, option(f"{f.MODEL_HELP} Required.")] = None,
    config: Annotated[str | None, option("The YAML file of a run, for every flag that is left out.")] = None,
    data: Annotated[list[str] | None, option(f.DATA_HELP)] = None,
    length: Annotated[int | None, option("Plan for sequences of this many tokens, in place of --data.")] = None,
    gpu: Annotated[
        str | None, option("t4, l4, rtx4090, a100, h100, b200 or a description file. Default: the local devices.")
    ] = None,
    devices: Annotated[int | None, option("How many devices. Default: 1 with --gpu, and otherwise all.")] = None,
    batch_size: f.BatchSize = None,
    metrics: f.Metrics = None,
    eval_data: Annotated[
        list[str] | None, option("The prompts that --metric answers. Default: those of --data.")
    ] = None,
    eval_max_new_tokens: f.AnswerLength = None,
    eval_samples: f.AnswerCount = None,
    as_json: f.Json = False,
    save_hlo: Annotated[str | None, option("Write the compiled micro-batch step here.", metavar="FILE")] = None,
) -> None:
    """Say whether a run fits, by compiling its step. It reads no weights and needs no GPU."""
    from jaxlora.storage.files import write_text

    flags = f.given(context)
    if config is not None:
        unused = (*f.JOB, *(("data", "eval_data", "eval_sets", "metrics", *f.EVAL_SPLITS) if length else ()))
        flags = {name: x for name, x in config_file.with_file(flags, context)[0].items() if name not in unused} | flags
    if (model := flags.get("model")) is None:
        raise InputError("plan needs --model.")
    if (length is None) == ("data" not in flags):
        raise InputError("plan needs either --data or --length.")
    if gpu is None:
        loading.start_devices(flags)
    elif "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"  # The card is only described, so JAX need not look for one.
    settings, lora, objective = loading.train_config(flags), loading.lora_config(flags), loading.objective(flags)
    if not loading.chosen(flags, ("target_modules", "target_parameters")):
        lora = _as_train_divides_it(lora, model, flags.get("revision"))
    tokenizer = loading.tokenizer(flags) if loading.chosen(flags, ("data", "eval_data", "eval_sets")) else None
    examples = loading.training_data(flags, tokenizer) if "data" in flags else None
    options = loading.chosen(flags, (*loading.MODEL_FLAGS, "metrics"))
    options["eval_data"] = loading.validation_data(flags, tokenizer)
    found = jl.plan(model, examples, settings, length=length, gpu=gpu, lora=lora, objective=objective, **options)
    print(json.dumps(found.to_dict()) if as_json else printable(found.text()))
    if save_hlo is not None:
        if found.hlo is None:
            raise InputError(f"The step is too large to compile, so {save_hlo} was not written.")
        write_text(Path(save_hlo).expanduser(), found.hlo)


def _as_train_divides_it(lora: Any, model: str, revision: str | None) -> Any:
    from jaxlora.models.default_lora import default_lora
    from jaxlora.models.families import read_config
    from jaxlora.storage import files, hub

    with contextlib.suppress(InputError):  # Planning says what is wrong with the model.
        path = hub.locate(model, ["config.json"], revision=revision) / "config.json"
        return default_lora(read_config(files.read_json(path), path), lora)
    return lora
