"""The loss of a model, with or without an adapter, over whole data sets."""

from typing import Any

from tqdm import tqdm

from jaxlora.config import TrainConfig
from jaxlora.core.inputs import check_base, devices_for
from jaxlora.core.policy import Policy
from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.lora.folders import reference_of
from jaxlora.objectives import Objective
from jaxlora.objectives.named import checked_objective
from jaxlora.parallel.group import Devices
from jaxlora.planning.choices import Work
from jaxlora.rl.recorded import trained_objective
from jaxlora.training.job import checked_source, new_table
from jaxlora.training.task_metrics import Metrics, TaskMetrics, read_metrics
from jaxlora.training.validation import joined, measure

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
        A dict with `loss`, the objective's metrics, `metrics`, and the numbers of `examples` and `labels`.

    Example:
        >>> jl.evaluate(model, held_out, adapter=run.adapter, metrics=["exact_match", "stop_rate"])
    """
    objective = _as_trained(objective, adapter, data).for_data(adapter, data)
    config = TrainConfig(batch_size=_ARRAY_EXAMPLES, row_length=row_length, devices=devices, seed=seed)
    check_base(model, config)
    policy = Policy(model, adapter, None, config, devices_for(model, config))
    source = checked_source(policy, objective, data, "data")
    if reference is None and objective.needs_reference:
        policy.reference = reference_of(adapter, model)
    elif reference is not None and reference is not False:
        if not objective.needs_reference:
            raise InputError("This objective uses no reference policy; leave reference out.")
        objective.check(model, reference, data)
        policy.reference = reference
    answering = TaskMetrics(read_metrics(metrics), data, max_new_tokens, temperature, samples, seed)
    if answering.functions:
        answering.check(model, adapter)
    elif (max_new_tokens, temperature, samples) != (None, 0, None):
        raise InputError("The settings for generating answers have no effect without metrics (--metric). Add one.")
    policy.plan = Work(model, adapter, source, config, policy.group).first_plan()
    with (
        advising("evaluating", policy.group.local[0], "lower row_length or max_length", "quantise the model"),
        tqdm(total=len(source), unit=" examples", disable=not progress, leave=False) as bar,
    ):
        found = measure(policy, objective, source, new_table(source) if objective.needs_reference else None, bar.update)
    return joined(found, answering.measure(model, adapter)) if answering.functions else found


def _as_trained(given: Any, adapter: Any, data: Any) -> Objective:
    settings = (format_of(adapter) or ChatFormat()).objective
    if settings and (given is None or (isinstance(given, str) and given == settings.get("name"))):
        trained = trained_objective(settings)
        given = trained if given or trained.kind == getattr(data, "kind", None) else None
    return checked_objective(given, data, adapter)
