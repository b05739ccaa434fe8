"""The loss of a model, with or without an adapter, over whole data sets."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxlora.config import TrainConfig
from jaxlora.core.inputs import check_base, devices_for, source_of
from jaxlora.core.policy import Policy, new_table
from jaxlora.data.source import Source
from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.lora.adapter import init_adapter, labels_of
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.lora.folders import reference_of
from jaxlora.objectives import GRPO, ClassObjective, Distill, Loss, Objective, ScoreObjective
from jaxlora.objectives.named import checked_objective
from jaxlora.objectives.teacher import with_loaded_teacher
from jaxlora.parallel.group import Devices
from jaxlora.planning.choices import Work
from jaxlora.rl.distill import DistillSource
from jaxlora.rl.grpo import RolloutSource
from jaxlora.rl.recorded import trained_objective
from jaxlora.training.class_metrics import ClassMetrics, for_history
from jaxlora.training.task_metrics import Metrics, TaskMetrics, read_metrics

_ARRAY_EXAMPLES = 64  # At a time, over all devices.


def evaluate(
    model: Any,
    data: Any,
    *,
    adapter: Any = None,
    objective: Any = None,
    reference: Any = None,
    devices: Devices = None,
    row_length: int | None = None,
    progress: bool = False,
    metrics: Metrics = (),
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    samples: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Measure the loss and any metrics over a data set, as `train` does for its validation data.

    Answers are made 16 at a time on one device, or on all if the base is sharded. In `train`, every evaluation samples
    with the run's `seed`.

    Args:
        model, data: As for `train`.
        adapter: Without one, the base model is measured.
        objective: As for `train`. By default, the one that `adapter` was trained with if it takes such data, or else
            the data's. That objective's name also brings its trained settings.
        reference: For DPO and KTO, the adapter of the reference policy, or False for the base model alone. By default,
            the one that `adapter` was trained against.
        devices: How many devices to use, or which. By default, all.
        row_length: Slots in a packed row. It changes speed, memory and rounding.
        progress: Show a progress bar.
        metrics: What to measure on generated answers, as for `train`.
        max_new_tokens: The most tokens in such an answer. By default, twice the longest reference answer.
        temperature, seed: As for `generate`.
        samples: Answer only this many of the examples. The loss is over all of them either way.

    Returns:
        A dict with `loss`, the objective's metrics, `metrics`, and the numbers of `examples` and `labels`. For a
        classifier it also has `precision`, `recall` and `f1`, each of the `classes` with its own, and the `confusion`.

    Example:
        >>> jl.evaluate(model, held_out, adapter=run.adapter, metrics=["exact_match", "stop_rate"])
    """
    objective = _as_trained(objective, adapter, data)
    if adapter is None and labels_of(model) and isinstance(objective, ScoreObjective | ClassObjective):
        _check_ending(data)
        adapter = init_adapter(model)  # It has the model's own head, and changes nothing.
    objective = objective.for_data(adapter, data)
    config = TrainConfig(batch_size=_ARRAY_EXAMPLES, row_length=row_length, devices=devices, seed=seed)
    check_base(model, config)
    policy = Policy(model, adapter, None, config, devices_for(model, config))
    objective = with_loaded_teacher(objective, model, policy.group)
    source = checked_source(policy, objective, data, "data")
    if reference is None and objective.needs_reference:
        policy.reference = reference_of(adapter, model)
    elif reference is not None and reference is not False:
        if not objective.needs_reference:
            raise InputError("This objective uses no reference policy; leave reference out.")
        objective.check(model, reference, data)
        policy.reference = reference
    measures = task_metrics(objective, metrics, {"": data}, model, adapter, max_new_tokens, temperature, samples, seed)
    policy.plan = Work(model, adapter, source, config, policy.group).first_plan()
    with (
        advising("evaluating", policy.group.local[0], "lower row_length or max_length", "quantise the model"),
        tqdm(total=len(source), unit=" examples", disable=not progress, leave=False) as bar,
    ):
        table = new_table(source.dataset) if objective.needs_reference else None
        found = _one_pass(policy, objective, source, table, measure := measures.get(""), bar.update)
    return _joined(found, measure.measure(model, adapter)) if measure and measure.sizes else found


def task_metrics(
    objective: Objective, metrics: Metrics, sets: Mapping[str, Any], model: Any, adapter: Any, *options: Any
) -> dict[str, TaskMetrics]:
    """What is measured on each data set besides the loss. `options` are the last four fields of `TaskMetrics`."""
    functions, classifies = read_metrics(metrics), isinstance(objective, ClassObjective)
    if not functions and any(options[:3]):
        raise InputError("The settings for generating answers have no effect without metrics (--metric). Add one.")
    if functions and not sets:
        raise InputError("metrics need data to evaluate on; pass eval_data (--eval-data or --eval-fraction).")
    kind = ClassMetrics if classifies else TaskMetrics
    measures = {name: kind(functions, data, *options) for name, data in sets.items() if functions or classifies}
    for each in measures.values():
        each.check(model, adapter)
    return measures


def _check_ending(data: Any) -> None:
    """A whole model reads plain text as its tokenizer ends it, where `load_data` ends it as an adapter is trained."""
    for source in getattr(data, "sources", ()):
        prompts = source.origin.prompts
        if "plain" in prompts.get("forms", ()) and source.tokenizer.adds_eos == ("ending" in prompts):
            raise InputError(
                f"This plain text was read {'without' if source.tokenizer.adds_eos else 'with'} an EOS, which is not "
                "how this model reads it. Use score, or read the data as conversations with chat=True (--chat)."
            )


def _as_trained(given: Any, adapter: Any, data: Any) -> Objective:
    settings = (format_of(adapter) or ChatFormat()).objective
    if settings and (given is None or (isinstance(given, str) and given == settings.get("name"))):
        trained = trained_objective(settings)
        kinds = trained.kind, "sft" if isinstance(trained, Distill) else trained.kind
        given = trained if given or getattr(data, "kind", None) in kinds else None
    return checked_objective(given, data, adapter)


def checked_source(policy: Policy, objective: Objective, data: Any, name: str = "eval_data") -> Source:
    objective.check(policy.model, policy.start, data)
    if isinstance(objective, GRPO):
        return RolloutSource(objective, policy.model, policy.start, data)
    if isinstance(objective, Distill) and objective.on_policy:
        return DistillSource(objective, policy.model, policy.start, data)
    return source_of(policy.model, objective, data, name)


def validate(
    policy: Policy,
    objective: Objective,
    sets: Mapping[str, Source],
    metrics: Mapping[str, TaskMetrics],
    tables: Mapping[str, np.ndarray | None],
) -> dict[str, float]:
    """The loss and metrics as means over the validation sets, and each named set's own as NAME_loss and so on."""
    found = {n: for_history(_one_pass(policy, objective, x, tables[n], metrics.get(n))) for n, x in sets.items()}
    for name, answering in [(name, each) for name, each in metrics.items() if each.sizes]:
        with jax.default_device(policy.group.local[0]):
            own = jax.device_put(policy.group.fetch(policy.placed_adapter))
            found[name] = _joined(found[name], answering.measure(policy.model, own, policy.placed.beat))
    keys = [key for key in next(iter(found.values())) if key not in ("examples", "labels")]
    keys = [key for key in keys if all(key in each for each in found.values())]  # A reward may log in only some.
    means = {key: sum(each[key] for each in found.values()) / len(found) for key in keys}
    return means | {f"{name}_{key}": found[name][key] for name, key in itertools.product(filter(None, found), keys)}


def _one_pass(
    policy: Policy,
    objective: Objective,
    source: Source,
    table: np.ndarray | None,
    measure: TaskMetrics | None,
    on_examples: Callable[[int], object] = lambda count: None,
) -> dict[str, Any]:
    """The loss and the objective's metrics, with every example counted once."""
    if isinstance(source, RolloutSource):
        return source.measure(policy)
    if isinstance(source, DistillSource):
        updates = source.held_out(policy)
    else:
        source, order = source.for_evaluation(policy.config.batch_size)
        loader = source.loader(order, policy.plan.layout(policy.config, policy.group.size))
        updates = source.updates(loader, range(loader.steps_per_epoch))
    parts, examples, labels = [], 0, 0
    classifying = measure if isinstance(measure, ClassMetrics) else None
    with contextlib.closing(updates):
        for update in updates:
            parts += (classifying.losses if classifying else Policy.losses)(policy, update, objective, table)
            examples, labels = examples + update.examples, labels + update.labels
            on_examples(update.examples)
    found = _means(parts) | {"examples": examples, "labels": labels}
    if not classifying:
        return found
    figures = classifying.figures(policy.start.classes)  # An objective's own figure of one of these names stays.
    return _joined(found, {x: y for x, y in figures.items() if x not in found or x in classifying.functions})


def _joined(found: dict[str, Any], measured: dict[str, float]) -> dict[str, Any]:
    if both := sorted(found.keys() & measured.keys()):
        raise InputError(f"The objective already reports {both[0]!r}. Give your metric another name.")
    return found | measured


def _means(parts: Sequence[Loss]) -> dict[str, float]:
    """The loss and metrics of all `parts`. They are added exactly, so their order and grouping do not matter."""
    total = jax.tree.map(lambda *leaves: _exact_sum(np.concatenate(leaves)), *parts)
    sums = {"loss": total.total, **total.metrics}
    return {name: value / total.weight if total.weight else math.nan for name, value in sums.items()}


def _exact_sum(values: np.ndarray) -> float:
    return math.fsum(values) if np.isfinite(values).all() else math.nan
