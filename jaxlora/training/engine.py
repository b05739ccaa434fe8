"""The compiled stages of an update, and the order in which a group of devices runs them.

Differentiating is one program with no collectives in it. Adding up, exchanging and applying are small programs of
their own.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlora.batch import Batch
from jaxlora.kernels import kernels_for
from jaxlora.kernels.cpu import workspace
from jaxlora.kernels.cpu.workspace import Buffers, Shapes, Workspace
from jaxlora.models.model import Model
from jaxlora.objectives import DPO, SFT, Reward
from jaxlora.objectives.base import Loss, Objective
from jaxlora.parallel import axis
from jaxlora.parallel.group import Group
from jaxlora.training import step
from jaxlora.training.arrays import Blocks
from jaxlora.training.config import TrainConfig
from jaxlora.training.optimizer import Optimizer
from jaxlora.training.step import Learner, Stats, Sums


def gradients(
    objective: Objective, model: Any, adapter: Any, seed: jax.Array, done: jax.Array, batch: Any, buffers: Buffers
) -> tuple[Sums, Buffers]:
    """One device's share of one micro-batch, after `done` updates, and what takes the place of donated `buffers`."""
    if buffers:  # pmap drops an argument that nothing reads, and its donation with it.
        batch, _ = jax.lax.optimization_barrier((batch, buffers))
    key = step.dropout_key(seed, done, batch.row[0])
    sums, backward = step.differentiate(objective, model, adapter, _contents(batch), key)
    return _unless_idle(batch, sums), _activations(backward, model, adapter) if buffers else ()


@functools.partial(jax.jit, static_argnums=0)
def _saved(objective: Objective, model: Any, adapter: Any, batch: Any) -> Buffers:
    """Only its shapes are asked for, and jit remembers them."""
    backward = jax.vjp(lambda own: step.measure(objective, model, own, batch, jax.random.key(0)).total, adapter)[1]
    return _activations(backward, model, adapter)


def _activations(backward: Any, model: Model, adapter: Any) -> Buffers:
    return workspace.activations(backward, (model, adapter), model.config.num_hidden_layers)


def losses(objective: Objective, model: Any, adapter: Any, batch: Any) -> Loss:
    return _unless_idle(batch, step.measure(objective, model, adapter, _contents(batch)))


def _contents(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch.examples) if isinstance(batch, Blocks) else batch


def _unless_idle(batch: Any, sums: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where((batch.row >= 0).any(), leaf, 0), sums)


def _reference(objective: Any, model: Any, adapter: Any, batch: Batch) -> jax.Array:
    return objective.reference(model, adapter, batch)


def _accumulate_in_order(pending: optax.MultiStepsState, sums: Sums) -> optax.MultiStepsState:
    """Every device adds every device's row, one after another, as a single device would."""
    return jax.lax.scan(lambda total, row: (step.accumulate(total, row), None), pending, axis.all_gather(sums))[0]


def _apply(optimizer: Optimizer, learner: Learner, sums: Sums) -> tuple[Learner, Stats, jax.Array]:
    return *step.apply(optimizer, learner, sums), optimizer.rate(learner.step)


class Outcome(NamedTuple):
    """What an update measured, on the host."""

    stats: Stats
    rate: np.ndarray
    sync_seconds: float


def working_bytes(program: Any) -> int:
    """The memory that a compiled step works in on each device."""
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.alias_size_in_bytes if analysis else 0


def no_reference(data: Any) -> np.ndarray:
    """The table that `Engine.place` fills: each sequence's reference log-probability, NaN until it is first met."""
    return np.full(data.n_sequences, np.nan, np.float32)


class Engine:
    """A model and an objective, placed once on a group of devices. Adapters and learners are stacked."""

    def __init__(
        self, group: Group, model: Any, objective: Objective, reference_adapter: Any = None, reproducible: bool = False
    ) -> None:
        self.group, self.objective = group, objective
        self._apart = reproducible  # For all arithmetic but plain addition, which rounds alike in any program.
        self._kernels = kernels_for(group.local[0])()
        self._options: dict[str, Any] = {"static": (0,), "apart": reproducible, "compiler_options": ()}
        if isinstance(model, Model):
            model = model.for_device(group.local[0])
            self._options["compiler_options"] = model.kernels.compiler_options
            if model.dtype != np.float32 and getattr(objective, "needs_reference", False):
                # XLA skips a rounding where that suits its fusions, which differ between the reference and the step.
                self._options["compiler_options"] += (("xla_allow_excess_precision", False),)
        self.model = group.share(model)
        self._reference_adapter = reference_adapter
        self._programs: set[tuple[Any, ...]] = set()
        # A user's objective stays on the caller's thread, where the JAX settings that it may rely on are.
        built_in = isinstance(objective, SFT | DPO | Reward)
        self._threaded = built_in and self._kernels.launch_blocks
        # Each lane takes working memory of its own, which remat="full" asks to spare.
        self.lanes = self._kernels.lanes if built_in and group.size == 1 and model.remat != "full" else 1
        # Only for the single-device program: across processes, pmap cannot be lowered from shapes alone.
        self._reuses_memory = built_in and self._kernels.reuses_activations and (group.size == 1 or self._apart)
        self._workspace = Workspace(
            lambda shapes: group.run(workspace.zeros, shapes, group.replicate(0), static=(0,), apart=reproducible)
        )

    @functools.cached_property
    def _reference_policy(self) -> Any:
        return self.group.share(self._reference_adapter)

    def place(self, batches: Sequence[Any], reference: np.ndarray | None = None, same_rows: bool = False) -> list[Any]:
        """Put an update's micro-batches on the devices, with the values from `reference`, which gains what it lacks.

        In bf16 a sequence's log-probability depends on its place in a row by enough to swamp an early margin. So a
        value is used again only if it came from the `same_rows`, as in evaluation.
        """
        if reference is not None:
            if not same_rows and isinstance(self.model, Model) and self.model.dtype != np.float32:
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
        placed = [self.group.split(batch) for batch in wanted]
        start = functools.partial(self._run, _reference, self._reference_policy, shared=(2,))
        started = list(self._each(start, placed))
        for batch, result in zip(wanted, started, strict=True):
            # Row by row, so that a sequence held in two rows gets the first one's value on any number of devices.
            values = self.group.fetch_all(result).reshape(batch.sequence_id.shape)
            for ids, row in zip(batch.sequence_id, values, strict=True):
                new = unknown(ids)
                reference[ids[new]] = row[new]

    def _each(self, start: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[Any]:
        """`start(batch)` for each placed micro-batch, in order."""
        if self.lanes == 1:
            yield from map(start, batches)
            return
        # JAX runs the programs of different threads side by side. Each waits for its own before it takes the next.
        threads = ThreadPoolExecutor(self.lanes, "jaxlora-lane")
        try:
            yield from threads.map(lambda batch: jax.block_until_ready(start(batch)), batches)
        finally:
            threads.shutdown(wait=False)  # Ctrl-C should not wait for the micro-batches under way.

    def _run(self, function: Callable[..., Any], *args: Any, shared: tuple[int, ...] = (), **options: Any) -> Any:
        """Start `function(objective, model, *args)`."""
        with self._trimmed(function, args):
            arguments = (self.objective, self.model, *args)
            options |= self._options
            return self.group.run(function, *arguments, shared=(1, *shared), threaded=self._threaded, **options)

    @contextlib.contextmanager
    def _trimmed(self, function: Callable[..., Any], args: Any = None) -> Iterator[None]:
        """Around a call that may compile, give back the heap that XLA's compiler freed, before the step needs it."""
        program = (function, *(np.shape(leaf) for leaf in jax.tree.leaves(args)))
        if is_new := program not in self._programs:
            self._programs.add(program)
            self._kernels.release_host_memory()
        yield
        if is_new:
            self._kernels.release_host_memory()

    def _buffer_shapes(self, adapter: Any, batch: Any) -> Shapes:
        """Those of the workspace for a placed micro-batch, if it is to have one."""
        if not self._reuses_memory:
            return ()
        config = self.model.config
        if math.prod(batch.tokens.shape[1:]) * config.hidden_size * config.num_hidden_layers < workspace.LEAST_STATES:
            return ()
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (adapter, batch))
        saved = _saved.eval_shape(self.objective, self.model, *own)
        return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in saved)

    def compile_step(self, adapter: Any, batch: Any) -> Any:
        """The program that `sum_gradients` runs for a placed micro-batch."""
        seed, done = self.group.share(np.uint32(0)), self.group.replicate(np.int32(0))
        buffers = self.group.outline(self._buffer_shapes(adapter, batch))
        arguments = (self.objective, self.model, adapter, seed, done, batch, buffers)
        lowered = self.group.lower(gradients, *arguments, shared=(1, 3), donate=(6,), **self._options)
        return lowered.compile()

    def sum_gradients(self, learner: Learner, batches: Sequence[Any], config: TrainConfig) -> tuple[Sums, float]:
        """The update's sums over all devices, once they are ready, and the seconds spent exchanging them."""
        group, pending, seconds = self.group, None, 0.0
        seed = group.share(np.uint32(config.seed))

        def differentiate(batch: Any) -> Sums:
            shapes = self._buffer_shapes(learner.adapter, batch)
            arguments = (learner.adapter, seed, learner.step, batch, self._workspace.take(shapes))
            sums, buffers = self._run(gradients, *arguments, shared=(3,), donate=(6,))
            # Waiting keeps another lane from taking buffers that are still in use.
            self._workspace.give_back(shapes, jax.block_until_ready(buffers))
            return sums

        if self.lanes > 1 and not config.reproducible:
            # Planning compiled the longest, so at the start one lane can work while the other compiles.
            batches = sorted(batches, key=lambda batch: -batch.tokens.size)
        for sums in self._each(differentiate, batches):
            pending = group.run(step.no_sums, sums) if pending is None else pending
            if config.reproducible and group.size > 1:
                pending, taken = self._exchange(_accumulate_in_order, pending, sums, donate=(0,))
                seconds += taken
            else:
                pending = group.run(step.accumulate, pending, sums, donate=(0,))
        assert pending is not None, "an update has at least one micro-batch"
        if config.reproducible or group.size == 1:
            return jax.block_until_ready(pending.acc_grads), seconds
        return self._exchange(axis.all_reduce, pending.acc_grads, "sum", config.all_reduce, static=(1, 2), donate=(0,))

    def _exchange(self, collective: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
        # Waiting first keeps the computing out of the time, and XLA aborts when one CPU device waits long for another.
        jax.block_until_ready(args)
        started = time.perf_counter()
        result = jax.block_until_ready(self.group.run(collective, *args, **options))
        return result, time.perf_counter() - started

    def update(
        self, learner: Learner, batches: Sequence[Any], optimizer: Optimizer, config: TrainConfig
    ) -> tuple[Learner, Outcome]:
        """One update. `learner` is donated, but only after all the gradients have arrived safely."""
        sums, seconds = self.sum_gradients(learner, batches, config)
        with self._trimmed(_apply):
            learner, *measured = self.group.run(
                _apply, optimizer, learner, sums, shared=(0,), donate=(1,), apart=self._apart
            )
        stats, rate = self.group.fetch(measured)
        return learner, Outcome(stats, rate, seconds)

    def measure(self, adapter: Any, batches: Sequence[Any]) -> list[Loss]:
        """Each micro-batch's sums, as host arrays with an entry for each device."""
        started = list(self._each(functools.partial(self._run, losses, adapter), batches))
        return [self.group.fetch_all(loss) for loss in started]


def means(parts: Sequence[Loss]) -> dict[str, float]:
    """The loss and metrics of all `parts`. They are added exactly, so their order and grouping do not matter."""
    total = jax.tree.map(lambda *leaves: _exact_sum(np.concatenate(leaves)), *parts)
    sums = {"loss": total.total, **total.metrics}
    return {name: value / total.weight if total.weight else math.nan for name, value in sums.items()}


def _exact_sum(values: np.ndarray) -> float:
    return math.fsum(values) if np.isfinite(values).all() else math.nan
