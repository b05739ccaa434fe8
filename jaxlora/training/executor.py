"""The compiled stages of an update, and the order in which a group of devices runs them.

Differentiating is one program, in which a device sees only its own examples. Adding up, exchanging and applying are
small programs of their own.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlora.batch import Batch
from jaxlora.data.arrays import Blocks
from jaxlora.kernels import kernels_for
from jaxlora.kernels.cpu import workspace
from jaxlora.kernels.cpu.workspace import Buffers, Shapes, Workspace
from jaxlora.kernels.gpu.cards import offline_options
from jaxlora.kernels.record import Options
from jaxlora.models.model import Model
from jaxlora.models.schedule import outer_loops
from jaxlora.objectives.base import Loss, Objective
from jaxlora.parallel import axis
from jaxlora.parallel.group import Group
from jaxlora.parallel.placement import Placement, Replicated, ShardedBase
from jaxlora.training import step
from jaxlora.training.config import TrainConfig
from jaxlora.training.loss_scale import LossScale, check_forward, first_scale
from jaxlora.training.step import Learner, Stats, Sums, UpdateRule
from jaxlora.training.sweep_stack import EachTrial


def gradients(
    objective: Objective,
    model: Any,
    adapter: Any,
    seed: jax.Array,
    done: jax.Array,
    batch: Any,
    buffers: Buffers,
    scale: LossScale | None,
) -> tuple[Sums, Buffers]:
    """One device's share of one micro-batch, after `done` updates, and what takes the place of donated `buffers`."""
    if buffers:  # pmap drops an argument that nothing reads, and its donation with it.
        batch, _ = jax.lax.optimization_barrier((batch, buffers))
    key = step.dropout_key(seed, done, batch.row[0])
    if isinstance(objective, EachTrial):
        return _unless_idle(batch, objective.sums(model, adapter, _contents(batch), key, scale)), ()
    sums, backward = step.differentiate(objective, model, adapter, _contents(batch), key, scale)
    return _unless_idle(batch, sums), _activations(backward, model, adapter) if buffers else ()


@functools.partial(jax.jit, static_argnums=0)
def _saved(objective: Objective, model: Any, adapter: Any, batch: Any) -> Buffers:
    """Only its shapes are asked for, and jit remembers them."""
    backward = jax.vjp(lambda own: step.loss_sums(objective, model, own, batch, jax.random.key(0)).total, adapter)[1]
    return _activations(backward, model, adapter)


def _activations(backward: Any, model: Model, adapter: Any) -> Buffers:
    return workspace.activations(backward, (model, adapter), outer_loops([kind for kind, _ in model.config.places]))


def losses(objective: Objective, model: Any, adapter: Any, batch: Any) -> Loss:
    return _unless_idle(batch, step.loss_sums(objective, model, adapter, _contents(batch)))


def _contents(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch.examples) if isinstance(batch, Blocks) else batch


def _unless_idle(batch: Any, sums: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where((batch.row >= 0).any(), leaf, 0), sums)


def _reference(objective: Objective, model: Any, adapter: Any, batch: Batch) -> jax.Array:
    return objective.reference(model, adapter, batch)


def _idle(objective: Objective, adapter: Any) -> Sums:
    return Sums(objective.idle_loss(), optax.tree.zeros_like(adapter))


def _accumulate_in_order(pending: optax.MultiStepsState, sums: Sums) -> optax.MultiStepsState:
    """Every device adds every device's row, one after another, as a single device would."""
    return jax.lax.scan(lambda total, row: (step.accumulate(total, row), None), pending, axis.all_gather(sums))[0]


def _backed_off(rule: UpdateRule, scale: LossScale, sums: Sums) -> tuple[LossScale, jax.Array]:
    return rule.backed_off(scale, sums)


def _apply(
    rule: UpdateRule, learner: Learner, sums: Sums, scale: LossScale | None
) -> tuple[Learner, Stats, jax.Array | None]:
    if scale and learner.scale:
        learner = dataclasses.replace(learner, scale=scale.unless_lowest(learner.scale))
    return *rule.apply(learner, sums), rule.rate(learner.step)


class Outcome(NamedTuple):
    """What an update measured, on the host."""

    stats: Stats
    rate: np.ndarray | None
    sync_seconds: float


def working_bytes(program: Any) -> int:
    """The memory that a compiled step works in on each device."""
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.alias_size_in_bytes if analysis else 0


def determinism(model: Any, device: Any) -> Options:
    """The compiler's options that make a program's bits the same each time, unless the model has opted out."""
    if isinstance(model, Model) and not model.kernels.deterministic:
        return ()
    return kernels_for(device).determinism(device)


def _place_model(group: Group, model: Any, objective: Objective, reproducible: bool) -> Placement:
    options = determinism(model, group.local[0])
    if not isinstance(model, Model):
        return Replicated(group, model, options, single_device=reproducible, any_thread=False, max_lanes=1)
    model = model.for_device(group.local[0])
    options = tuple(dict(model.kernels.compiler_options + options + offline_options(group.local[0])).items())
    if model.dtype != np.float32 and objective.compares_passes:
        # XLA skips a rounding where that suits its fusions, which differ between the reference and the step.
        options += (("xla_allow_excess_precision", False),)
    if model.mesh is not None:
        return ShardedBase(group, model, options)
    lanes = 1 if model.remat in ("full", "offload") else model.kernels.lanes  # Each takes working memory of its own.
    return Replicated(
        group, model, options, single_device=reproducible, any_thread=objective.runs_the_decoder, max_lanes=lanes
    )


class Executor:
    """A model and an objective, placed once on a group of devices. Adapters and learners are stacked.

    `beat` is called whenever a micro-batch has been dealt with, as a sign of life.
    """

    def __init__(
        self,
        group: Group,
        model: Any,
        objective: Objective,
        reference_adapter: Any = None,
        reproducible: bool = False,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        self.group, self.objective, self.placement = (
            group,
            objective,
            _place_model(group, model, objective, reproducible),
        )
        self._reference_adapter, self.beat = reference_adapter, beat
        self._kernels = kernels_for(group.local[0])()
        self._run = functools.partial(group.run, compiler_options=determinism(model, group.local[0]))
        # All arithmetic needs that to be reproducible, except plain addition, which rounds alike in any program.
        self._run_alone = run_alone = functools.partial(self._run, single_device=reproducible)
        # It must not refer to `self`, or its memory would be held until Python next looks for cycles.
        self._workspace = Workspace(lambda shapes: run_alone(workspace.zeros, shapes, group.replicate(0), static=(0,)))

    @functools.cached_property
    def _reference_policy(self) -> Any:
        return self.group.share(self._reference_adapter)

    def place(self, batches: Sequence[Any], reference: np.ndarray | None = None, same_rows: bool = False) -> list[Any]:
        """Put an update's micro-batches on the devices, with the values from `reference`, which gains what it lacks.

        In bf16 a sequence's log-probability depends on its place in a row by enough to swamp an early margin. So a
        value is used again only if it came from the `same_rows`, as in evaluation.
        """
        if reference is not None:
            model = self.placement.model
            if not same_rows and isinstance(model, Model) and model.dtype != np.float32:
                for batch in batches:
                    reference[batch.sequence_id[batch.sequence_id >= 0]] = np.nan
            self._complete(reference, batches)
            batches = [
                batch.replace(reference=np.where(batch.sequence_id >= 0, reference[batch.sequence_id], 0))
                for batch in batches
            ]
        return [self.group.split(batch) for batch in batches]

    def _complete(self, reference: np.ndarray, batches: Sequence[Batch]) -> None:
        def unknown(ids: Any) -> np.ndarray:
            return (ids >= 0) & np.isnan(reference[ids])

        wanted = [batch for batch in batches if unknown(batch.sequence_id).any()]
        for batch, values in zip(wanted, self.values(wanted), strict=True):
            # Row by row, so that a sequence held in two rows gets the first one's value on any number of devices.
            for ids, row in zip(batch.sequence_id, values, strict=True):
                new = unknown(ids)
                reference[ids[new]] = row[new]

    def values(self, batches: Sequence[Any], adapter: Any = None) -> list[np.ndarray]:
        """The objective's `reference` of host micro-batches, under `adapter` or else under the starting one."""
        policy = self._reference_policy if adapter is None else self.group.share(adapter)
        start = functools.partial(self.placement.run, _reference, self.objective, policy, shared=(2,))
        found = self._fetch_each(start, list(map(self.group.split, batches)))
        for each in found:
            check_forward(self.placement.model, each, "A reference log-probability")
        return [each.reshape(len(batch.row), -1) for batch, each in zip(batches, found, strict=True)]

    def compile_ahead(self, adapter: Any, batches: Sequence[Any], *, values: bool) -> None:
        """Compile what updates with micro-batches of these shapes, or with none, will run."""
        self._run(_idle, self.objective, adapter, static=(0,))
        for batch in map(self.group.split, batches):
            shapes = self._buffer_shapes(adapter, batch)
            buffers = self._workspace.take(shapes)
            if self.placement.runs_single_device_program and len(self.group.local) > 1:  # Each compiles its own.
                arguments = self._first_arguments(adapter, batch, buffers)
                buffers = self.placement.run(gradients, self.objective, *arguments, shared=(3,), donate=(6,))[1]
                if values:
                    self.placement.run(_reference, self.objective, self._reference_policy, batch, shared=(2,))
            else:
                self.compile_step(adapter, batch)
                if values:
                    self.placement.lower(
                        _reference, self.objective, self._reference_policy, batch, shared=(2,)
                    ).compile()
            self._workspace.give_back(shapes, jax.block_until_ready(buffers))
            self.beat()

    def _each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        """The results of `start`. The host stays one micro-batch ahead of the devices, so that a hang shows in time."""
        previous = None
        for result in self.placement.each(start, batches):
            jax.block_until_ready(previous)
            self.beat()
            yield (previous := result)

    def _fetch_each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> list[Any]:
        return [self.group.fetch_all(result) for result in list(self._each(start, batches))]

    def _buffer_shapes(self, adapter: Any, batch: Any) -> Shapes:
        """Those of the workspace for a placed micro-batch, if it is to have one."""
        placement = self.placement
        if not (
            self._kernels.reuses_activations
            and self.objective.runs_the_decoder
            and placement.runs_single_device_program
        ):
            return ()
        config = placement.model.config
        if math.prod(batch.tokens.shape[1:]) * config.hidden_size * config.num_hidden_layers < workspace.LEAST_STATES:
            return ()
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (adapter, batch))
        saved = _saved.eval_shape(self.objective, placement.model, *own)
        return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in saved)

    def _first_arguments(self, adapter: Any, batch: Any, buffers: Any) -> tuple[Any, ...]:
        """Those of `gradients` in a run's first update, for compiling it."""
        trials = (self.objective.trials,) if isinstance(self.objective, EachTrial) else ()
        done, scale = self.group.replicate((np.int32(0), first_scale(self.placement.model, trials)))
        return adapter, self.group.share(np.uint32(0)), done, batch, buffers, scale

    def compile_step(self, adapter: Any, batch: Any) -> Any:
        """The program that `sum_gradients` runs for a placed micro-batch."""
        arguments = self._first_arguments(adapter, batch, self.group.outline(self._buffer_shapes(adapter, batch)))
        return self.placement.lower(gradients, self.objective, *arguments, shared=(3,), donate=(6,)).compile()

    def sum_gradients(self, learner: Learner, batches: Sequence[Any], config: TrainConfig) -> tuple[Sums, float]:
        """The update's sums over all devices, once they are ready, and the seconds spent exchanging them."""
        group, pending, seconds = self.group, None, 0.0
        if not batches:
            return self._run(_idle, self.objective, learner.adapter, static=(0,)), seconds
        seed = group.share(np.uint32(config.seed))

        def differentiate(batch: Any) -> Sums:
            shapes = self._buffer_shapes(learner.adapter, batch)
            arguments = (learner.adapter, seed, learner.step, batch, self._workspace.take(shapes), learner.scale)
            sums, buffers = self.placement.run(gradients, self.objective, *arguments, shared=(3,), donate=(6,))
            # Waiting keeps another lane from taking buffers that are still in use.
            self._workspace.give_back(shapes, jax.block_until_ready(buffers))
            return sums

        if self.placement.lanes > 1 and not config.reproducible:
            # Planning compiled the longest, so at the start one lane can work while the other compiles.
            batches = sorted(batches, key=lambda batch: -batch.tokens.size)
        for sums in self._each(differentiate, batches):
            pending = self._run(step.no_sums, sums) if pending is None else pending
            if config.reproducible and group.size > 1:
                pending, taken = self._exchange(_accumulate_in_order, pending, sums, donate=(0,))
                seconds += taken
            else:
                pending = self._run(step.accumulate, pending, sums, donate=(0,))
        assert pending is not None
        if config.reproducible or group.size == 1:
            return jax.block_until_ready(pending.acc_grads), seconds
        return self._exchange(axis.all_reduce, pending.acc_grads, "sum", config.all_reduce, static=(1, 2), donate=(0,))

    def _exchange(self, collective: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
        # Waiting first keeps the computing out of the time, and XLA aborts when one CPU device waits long for another.
        jax.block_until_ready(args)
        started = time.perf_counter()
        result = jax.block_until_ready(self._run(collective, *args, **options))
        return result, time.perf_counter() - started

    def update(
        self, learner: Learner, batches: Sequence[Any], rule: UpdateRule, config: TrainConfig
    ) -> tuple[Learner, Outcome]:
        """One update. `learner` is donated, but only after all the gradients have arrived safely."""
        (sums, seconds), scale = self.sum_gradients(learner, batches, config), learner.scale
        while scale:
            total, done = self.group.fetch((sums.loss.total, learner.step))
            check_forward(self.placement.model, total, f"The loss of step {done + 1}")
            scale, again = self._run_alone(_backed_off, rule, scale, sums, shared=(0,))
            if not self.group.fetch(again):
                break
            del sums  # The plan has no room for it beside the next.
            sums, seconds = self.sum_gradients(dataclasses.replace(learner, scale=scale), batches, config)
        learner, *measured = self._run_alone(_apply, rule, learner, sums, scale, shared=(0,), donate=(1,))
        stats, rate = self.group.fetch(measured)
        return learner, Outcome(stats, rate, seconds)

    def losses(self, adapter: Any, batches: Sequence[Any]) -> list[Loss]:
        """Each micro-batch's sums, as host arrays with an entry for each device."""
        found = self._fetch_each(functools.partial(self.placement.run, losses, self.objective, adapter), batches)
        check_forward(self.placement.model, [each.total for each in found], "The evaluation's loss")
        return found
