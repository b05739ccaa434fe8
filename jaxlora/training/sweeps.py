"""Training several adapters at once, in one compiled program with one copy of the base.

The trials are padded to one shape and stacked, and to the engine they are one adapter with one objective.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.data import Update, prefetch
from jaxlora.device_memory import advising
from jaxlora.errors import InputError
from jaxlora.lora.adapter import Adapter, init_adapter
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.config import checked_config as checked_lora
from jaxlora.objectives.base import Loss
from jaxlora.parallel import use_deterministic_kernels
from jaxlora.parallel.group import Group
from jaxlora.training import memory, occupancy, report, step
from jaxlora.training.arrays import ArrayData
from jaxlora.training.config import TrainConfig, checked_config, total_steps
from jaxlora.training.engine import Engine
from jaxlora.training.evaluation import reference_tables, validate
from jaxlora.training.optimizer import Optimizer, make_optimizer
from jaxlora.training.run import Run
from jaxlora.training.step import Learner, Stats, Sums
from jaxlora.training.sweep_trials import Sweep, Trial, read_trials
from jaxlora.training.task import (
    Plan,
    Task,
    checked,
    checked_objective,
    choose_plan,
    make_loader,
    planned,
    prepared,
)

_SINGLE_RUN_FIELDS = ("out", "eval_every", "patience")
_BY_TRIAL = Learner(adapter=0, moments=0, step=None, skipped=0)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _EachTrial:
    """An objective over stacked trials. Trial `k`'s sums are the metrics `k/loss`, `k/accuracy` and so on."""

    objective: Any
    # For each site, [trial][layer]: what B is multiplied by, so that the stack's scale becomes the trial's own.
    factors: tuple[tuple[str, tuple[tuple[float, ...], ...]], ...]
    together: int = 1  # How many trials are computed side by side. The rest take turns, in the same memory.

    def reference(self, model: Any, adapter: Adapter, batch: Any) -> jax.Array:
        return self.objective.reference(model, adapter, batch)

    def __call__(self, model: Any, stack: Adapter, batch: Any, key: jax.Array | None) -> Loss:
        def run(trial: tuple[Adapter, dict[str, jax.Array]]) -> Sums:
            def objective(model: Any, adapter: Adapter, batch: Any, key: jax.Array | None) -> Loss:
                return self.objective(model, _rescaled(adapter, trial[1]), batch, key)

            if key is None:
                return Sums(step.measure(objective, model, trial[0], batch), None)
            return step.differentiate(objective, model, trial[0], batch, key)[0]

        trials = jax.lax.stop_gradient(stack), {name: jnp.array(values, jnp.float32) for name, values in self.factors}
        sums = jax.lax.map(run, trials, batch_size=self.together if self.together > 1 else None)
        named = {"loss": sums.loss.total, **sums.loss.metrics}
        metrics = {f"{k}/{name}": value for name, values in named.items() for k, value in enumerate(values)}
        # Differentiating the loop would keep every trial's activations at once. So each trial took its own gradient,
        # and the total is a stand-in that has exactly those gradients; its value is never read.
        total = 0.0 if key is None else sum(jax.tree.leaves(jax.tree.map(jnp.vdot, sums.gradients, stack)))
        return Loss(jnp.asarray(total), sums.loss.weight[0], metrics)


def _rescaled(adapter: Adapter, factors: Mapping[str, jax.Array]) -> Adapter:
    weights = dict(adapter.weights)
    for name, factor in factors.items():
        b = weights[name]["B"]
        weights[name] = weights[name] | {"B": b * factor.reshape(-1, *[1] * (b.ndim - 1))}
    return dataclasses.replace(adapter, weights=weights)


def _stacked(starts: Sequence[Adapter]) -> tuple[Adapter, Any]:
    """The trials as one pytree, and their factors. Padding is zero in both A and B, so it gets no gradient."""
    widest = max(starts, key=lambda start: start.config.r)

    def stack(like: jax.Array, *leaves: jax.Array) -> np.ndarray:
        padded = np.zeros((len(leaves), *like.shape), like.dtype)
        for into, leaf in zip(padded, leaves, strict=True):
            into[tuple(map(slice, leaf.shape))] = leaf
        return padded

    weights = jax.tree.map(stack, widest.weights, *(start.weights for start in starts))
    config = dataclasses.replace(widest.config, lora_alpha=1, alpha_pattern={})
    common = dataclasses.replace(widest, weights=weights, config=config)
    factors = tuple(
        (shared.site.name, tuple(tuple(np.divide(own.scales, [s or 1 for s in shared.scales])) for own in owns))
        for shared, *owns in zip(common.targets, *(start.targets for start in starts), strict=True)
        if any(shared.ranks)
    )
    return common, factors


def _unstacked(stack: Adapter, index: int, start: Adapter) -> Adapter:
    weights = jax.tree.map(lambda own, all_: all_[index][tuple(map(slice, own.shape))], start.weights, stack.weights)
    return dataclasses.replace(start, weights=jax.device_put(weights))


def _apply(optimizer: Optimizer, rates: jax.Array, learner: Learner, sums: Sums) -> tuple[Learner, Stats]:
    """Each trial is clipped, checked and stepped on its own."""

    def apply(rate: jax.Array, learner: Learner, total: jax.Array, gradients: Adapter) -> tuple[Learner, Stats]:
        own = dataclasses.replace(optimizer, learning_rate=rate)
        return step.apply(own, learner, Sums(Loss(total, sums.loss.weight), gradients))

    totals = jnp.stack([sums.loss.metrics[f"{k}/loss"] for k in range(len(rates))])
    return jax.vmap(apply, (0, _BY_TRIAL, 0, 0), (_BY_TRIAL, 0))(rates, learner, totals, sums.gradients)


def _fitted(task: Task, count: int, config: TrainConfig, group: Group) -> tuple[Task, Plan]:
    """Where one trial's micro-batch leaves a device idle, several go side by side, if that fits."""
    together = count
    if not isinstance(task.data, ArrayData):
        loader = make_loader(task.data, config, choose_plan(task, config, group), group.size)
        slots = max(occupancy.update_slots(task, config, group), loader.row_lengths[-1])
        together = int(occupancy.useful_slots(group) // slots)
    together = max(n for n in range(1, count + 1) if n <= max(together, 1) and count % n == 0)
    if together > 1 and not config.reproducible:  # Its bits must not depend on the devices.
        wide = dataclasses.replace(task, objective=dataclasses.replace(task.objective, together=together))
        with contextlib.suppress(InputError):  # Any other fault is met again below.
            return wide, memory.fit_plan(wide, config, group, adjust=False)
    return task, memory.fit_plan(task, config, group)


@contextlib.contextmanager
def _progress(steps: int, shown: bool) -> Iterator[Callable[[Update, np.ndarray], None]]:
    """The display of a single run, following the lowest of the trials' losses."""
    run, last = Run(steps, {}, lambda: None), time.perf_counter()
    with report.progress(run) if shown else contextlib.nullcontext(lambda record: None) as watcher:

        def show(update: Update, losses: np.ndarray) -> None:
            nonlocal last
            run.step, before, last = update.step + 1, last, time.perf_counter()
            record = {"step": run.step, "loss": float(np.fmin.reduce(losses)), "seconds": last - before}
            run.history.append(record | ({"tokens": update.tokens} if update.tokens else {"examples": update.examples}))
            watcher(run.history[-1])

        yield show


def sweep(
    model: Any,
    lora: LoraConfig,
    data: Any,
    config: TrainConfig | None = None,
    *,
    trials: Sequence[Mapping[str, Any]],
    eval_data: Any,
    objective: Any = "sft",
) -> Sweep:
    """Train a new adapter for each trial, and rank them by their loss on `eval_data`.

    A trial is a dict with any of "learning_rate", "r", "lora_alpha" and "seed", which is that of `init_adapter`.
    All else comes from `lora` and `config`, the order of the data included. Each result equals that of `train` with
    the same settings, up to rounding.
    """
    lora, config, objective = checked_lora(lora), checked_config(config), checked_objective(objective)
    settings = read_trials(trials, lora, config)
    _check_options(lora, config, objective, eval_data)
    starts = []
    for own in settings:
        start = init_adapter(
            model, dataclasses.replace(lora, r=own["r"], lora_alpha=own["lora_alpha"]), seed=own["seed"]
        )
        starts.append(prepared(model, start, objective, config.seed))
    single = checked(model, starts[0], objective, data, eval_data)
    group = Group.of(config.devices)
    steps = total_steps(config, -(-len(single.data) // config.batch_size))
    optimizer = make_optimizer(config, steps, starts[0])
    stack, factors = _stacked(starts)
    task = dataclasses.replace(single, adapter=stack, objective=_EachTrial(objective, factors))
    task, plan = _fitted(task, len(starts), config, group)
    if group.leads:
        report.announce(single, group)

    engine = Engine(group, planned(model, plan), task.objective, starts[0], config.reproducible)
    references = reference_tables(single)
    rates = np.array([own["learning_rate"] for own in settings], np.float32)
    loader = make_loader(task.data, config, plan, group.size)
    learner = group.replicate(jax.jit(jax.vmap(step.new_learner, (0, None), _BY_TRIAL))(stack, optimizer))
    losses, in_a_row, diverged = [], np.zeros(len(starts), int), np.zeros(len(starts), bool)
    with (
        contextlib.closing(prefetch(loader, range(steps))) as updates,
        advising("sweeping", group.local[0], "run fewer trials at once", 'set remat="full"', "lower row_length"),
        _progress(steps, config.progress and group.leads) as show,
    ):
        for update in updates:
            sums, _ = engine.sum_gradients(learner, engine.place(update.batches, references.get("data")), config)
            learner, stats = group.run(
                _apply, optimizer, rates, learner, sums, shared=(0, 1), donate=(2,), apart=config.reproducible
            )
            stats = group.fetch(stats)
            losses.append(stats.loss)
            in_a_row = np.where(stats.skipped, in_a_row + 1, 0)
            diverged |= in_a_row >= config.max_skipped
            show(update, stats.loss)
            if diverged.all():
                break

    found = validate(engine, learner.adapter, task, config, plan, references)
    stack, results = group.fetch(learner.adapter), []
    for k, (own, start) in enumerate(zip(settings, starts, strict=True)):
        metrics = {name.removeprefix(f"{k}/"): float(x) for name, x in found.items() if name.startswith(f"{k}/")}
        loss = metrics.pop("loss")
        failed = bool(diverged[k]) or not math.isfinite(loss)
        results.append(Trial(own, _unstacked(stack, k, start), loss, metrics, failed, [float(x[k]) for x in losses]))
    return Sweep(sorted(results, key=lambda trial: math.inf if trial.diverged else trial.eval_loss))


def _check_options(lora: LoraConfig, config: TrainConfig, objective: Any, eval_data: Any) -> None:
    if eval_data is None:
        raise InputError("A sweep ranks its trials by validation loss; pass eval_data.")
    if given := [name for name in _SINGLE_RUN_FIELDS if getattr(config, name) is not None]:
        raise InputError(
            f"A sweep writes nothing and evaluates once, at the end; leave out {', '.join(given)}. "
            "Keep a result with save_adapter(result.best.adapter, folder)."
        )
    if getattr(objective, "needs_reference", False) and not lora.init_lora_weights:
        raise InputError("The trials share one reference policy, so init_lora_weights cannot be False.")
    if config.reproducible:
        use_deterministic_kernels()
