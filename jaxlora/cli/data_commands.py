"""`jaxlora eval`, `score` and `inspect`: the commands that read a data set and report on it."""

import functools
import os
import sys
from typing import Annotated, Any

import typer

import jaxlora as jl
from jaxlora.cli import flags as f
from jaxlora.cli import loading, output
from jaxlora.cli.flags import option
from jaxlora.display import json_line, printable

_SHOWN_CLASSES = 20  # --json has the confusion matrix of more.


@f.taking(f.OBJECTIVE, f.DATA, f.SPLITS, f.TEMPLATE, f.MODEL, f.JOB)
def evaluate(
    context: typer.Context,
    data: f.Data,
    model: f.ModelOfAdapter = None,
    adapter: f.Adapter = None,
    metrics: f.Metrics = None,
    max_new_tokens: f.AnswerLength = None,
    temperature: f.AnswerTemperature = None,
    samples: f.AnswerCount = None,
    seed: Annotated[int | None, option("For answers that are drawn. Default: 0.")] = None,
    as_json: f.Json = False,
    reference: Annotated[
        str | None, option("For DPO and KTO, the reference policy's adapter, or none. Default: as trained.")
    ] = None,
    devices: f.Devices = None,
) -> None:
    """Measure the loss and the answers on a data set, with or without an adapter."""
    from jaxlora.inference.tuned import with_trained_columns

    given = f.given(context)
    loading.start_devices(given)
    flags = loading.as_trained(loading.with_base(given))
    # The two flags for answers are the objective's own if it samples, and otherwise the metrics'.
    does_sample = flags.get("objective") == "grpo" or (flags.get("objective") == "distill" and not metrics)
    answering = {} if does_sample else loading.chosen(flags, f.ROLLOUTS)
    objective = loading.objective({name: x for name, x in flags.items() if name not in answering}, _trained(flags))
    tokenizer = loading.tokenizer(flags)
    read = functools.partial(jl.load_data, loading.source(flags), tokenizer)
    examples, base = with_trained_columns(_format(flags), read, **loading.data_options(flags)), loading.model(flags)
    if examples.kind == "sft" and flags.get("objective") == "dpo" and "objective" not in given:
        objective = "sft"
    adapters = {
        "adapter": loading.adapter(flags, base, reader=tokenizer),
        "reference": reference != "none" and loading.adapter(flags, base, "reference"),
    }
    options = loading.chosen(flags, ("devices", "metrics", "samples", "seed")) | answering
    objective = loading.with_rewards(objective, flags)
    result = jl.evaluate(base, examples, **adapters, **options, objective=objective, progress=sys.stderr.isatty())
    if as_json:
        print(json_line(result))
        return
    classes, confusion = result.pop("classes", {}), result.pop("confusion", None)
    for name, value in result.items():
        print(f"{name}: {value:.5f}" if isinstance(value, float) else f"{name}: {value:,}")
    if classes:
        rows = [
            [name, *(f"{x:.3f}" if isinstance(x, float) else x for x in own.values())] for name, own in classes.items()
        ]
        _print_table([["class", *next(iter(classes.values()))], *rows])
    if confusion and len(classes) <= _SHOWN_CLASSES:
        _print_table([["true \\ predicted", *classes], *([x, *row] for x, row in zip(classes, confusion, strict=True))])


def _print_table(rows: list[list[Any]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print()
    for first, *others in cells:
        print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="  ")


def _format(flags: loading.Flags) -> Any:
    return flags["source"].format if "source" in flags else None


def _trained(flags: loading.Flags) -> Any:
    """The adapter's own objective, if that is the one to measure."""
    from jaxlora.rl.recorded import trained_objective

    settings = recorded.objective if (recorded := _format(flags)) else {}
    return trained_objective(settings) if settings and settings.get("name") == flags["objective"] else None


@f.taking(f.READING, f.SPLITS, f.TEMPLATE, f.MODEL, f.SHARDED_ONLY)
def score(
    context: typer.Context,
    data: f.Data,
    adapter: Annotated[str | None, option("A reward adapter or a classifier, unless --model is a whole one.")] = None,
    model: f.ModelOfAdapter = None,
    out: output.Out = None,
    max_length: Annotated[
        int | None, option("Read only this many tokens of each record. Default: all, or a classifier's limit.")
    ] = None,
) -> None:
    """Score records with a reward model or adapter, or classify them. It writes each with its result, in order."""
    flags = f.given(context)
    output.check_free(out)
    loading.start_shards(flags)
    flags = loading.with_base(flags)
    source, tokenizer, base = loading.source(flags), loading.tokenizer(flags), loading.model(flags)
    judge = loading.adapter(flags, base, reader=tokenizer)
    output.write_lines(jl.score_records(base, tokenizer, source, adapter=judge, **loading.data_options(flags)), out)


@f.taking(f.DATA, f.SPLITS, f.EVAL_SPLITS, f.TEMPLATE)
def inspect(
    context: typer.Context,
    model: f.Model,
    data: f.Data,
    eval_data: f.EvalData = None,
    objective: f.Objective = None,
    add_tokens: f.AddTokens = None,
    show: Annotated[int | None, option("How many examples to print. Default: 3.")] = None,
    as_json: f.Json = False,
    batch_size: f.BatchSize = None,
    revision: f.Revision = None,
) -> None:
    """Show what would be trained on. No weights are loaded."""
    flags = f.given(context)
    options = loading.data_options(flags) | loading.chosen(flags, ("show", "batch_size"))
    source, validation = loading.source(flags, to_train=True), loading.eval_source(flags)
    report = jl.inspect_data(source, loading.tokenizer(flags), validation=validation, **options)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(json_line(report.to_dict()) if as_json else report.text(color=colour))
