"""A base on its devices, and the compiled programs that run there.

Differentiating is one program, in which a device sees only its own examples. Adding up, exchanging and applying are
small programs of their own. Adapters, learners and results are stacked, with a slice for each device.
"""

import copy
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

from jaxlora.core import step
from jaxlora.core.loss_scale import LossScale, check_forward
from jaxlora.core.step import Learner, Sums, UpdateRule
from jaxlora.data.arrays import Blocks
from jaxlora.data.pack.images import with_patches
from jaxlora.errors import InputError
from jaxlora.inference.images import ImageEncoder, adapts_tower, grain_of
from jaxlora.kernels import kernels_for
from jaxlora.kernels.cpu import workspace
from jaxlora.kernels.cpu.workspace import Buffers, Shapes, Workspace
from jaxlora.kernels.gpu.cards import offline_options
from jaxlora.kernels.record import Options
from jaxlora.models.model import Model
from jaxlora.models.schedule import outer_loops
from jaxlora.objectives import Loss, Objective, Teacher, label_logprobs
from jaxlora.objectives.teacher import teacher_of
from jaxlora.parallel import axis
from jaxlora.parallel.group import Group, local_part
from jaxlora.parallel.placement import Replicated, ShardedBase

_APPLYING: dict[str, Any] = {"shared": (0,), "donate": (1,), "is_local": True}


class Taught(NamedTuple):
    """What a program is given in place of the model, if its objective has a teacher."""

    model: Any
    teacher: Teacher


def _unpacked(objective: Any, model: Any) -> tuple[Any, Any]:
    return (objective.with_teacher(model.teacher), model.model) if isinstance(model, Taught) else (objective, model)


def gradients(
    objective: Any,
    model: Any,
    adapter: Any,
    seed: jax.Array,
    done: jax.Array,
    batch: Any,
    buffers: Buffers,
    scale: LossScale | None,
) -> tuple[Sums, Buffers]:
    """One device's share of one micro-batch, after `done` updates, and what takes the place of donated `buffers`.

    In place of an objective it takes a function that gives the sums itself, as that of a sweep does.
    """
    if not buffers:
        return _differentiated(objective, model, adapter, seed, done, batch, scale)[0], ()
    # pmap drops an argument that nothing reads, and its donation with it.
    batch, _ = jax.lax.optimization_barrier((batch, buffers))
    return _with_activations(objective, model, adapter, seed, done, batch, scale)


def _differentiated(
    objective: Any, model: Any, adapter: Any, seed: jax.Array, done: jax.Array, batch: Any, scale: LossScale | None
) -> tuple[Sums, Any]:
    objective, model = _unpacked(objective, model)
    key = step.dropout_key(seed, done, batch.row[0])
    if not isinstance(objective, Objective):
        return _unless_idle(batch, objective(model, adapter, batch, key, scale)), None
    sums, backward = step.differentiate(objective, model, adapter, contents(batch), key, scale)
    return _unless_idle(batch, sums), backward


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _with_activations(objective: Objective, model: Any, adapter: Any, *others: Any) -> tuple[Sums, Buffers]:
    """It is traced to find the shapes of the buffers. Under jit, the step that takes them reuses that trace."""
    sums, backward = _differentiated(objective, model, adapter, *others)
    model = _unpacked(objective, model)[1]
    loops = outer_loops([kind for kind, _ in model.config.places])
    return sums, workspace.activations(backward, (model, adapter), loops)


def losses(objective: Objective, model: Any, adapter: Any, batch: Any) -> Loss:
    return _unless_idle(batch, step.loss_sums(*_unpacked(objective, model), adapter, contents(batch)))


def references(objective: Objective, model: Any, adapter: Any, batch: Any) -> jax.Array:
    objective, model = _unpacked(objective, model)
    return objective.reference(model, adapter, batch)


def logprobs(temperature: float, model: Any, adapter: Any, batch: Any) -> jax.Array:
    return label_logprobs(model, adapter, batch, temperature=temperature)


def contents(batch: Any) -> Any:
    """What the objective sees of a device's micro-batch."""
    return jax.tree.map(lambda leaf: leaf[0], batch.examples) if isinstance(batch, Blocks) else batch


def _unless_idle(batch: Any, sums: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where((batch.row >= 0).any(), leaf, 0), sums)


def _zero_sums(adapter: Any) -> Sums:
    """Those of an update with no rows, as when no sampled answer has an advantage. The optimiser still steps."""
    return Sums(Loss(jnp.zeros(()), jnp.ones(())), optax.tree.zeros_like(adapter))


def _accumulate_in_order(pending: optax.MultiStepsState, sums: Sums) -> optax.MultiStepsState:
    """Every device adds every device's row, one after another, as a single device would."""
    return jax.lax.scan(lambda total, row: (step.accumulate(total, row), None), pending, axis.all_gather(sums))[0]


def determinism(model: Any, device: Any) -> Options:
    """The compiler's options that make a program's bits the same each time, unless the model has opted out."""
    if isinstance(model, Model) and not model.kernels.deterministic:
        return ()
    return kernels_for(device).determinism(device)


class PlacedModel:
    """A base, placed once on a group of devices. `beat` is called after each micro-batch, as a sign of life."""

    def __init__(self, group: Group, model: Any, *, reproducible: bool = False) -> None:
        self.group, self._reproducible, device = group, reproducible, group.local[0]
        self.beat: Callable[[], None] = lambda: None
        self.compares_passes = False  # Whether the results of two programs are compared, and so must round alike.
        self._options = determinism(model, device)  # Of every program. Those that run the model have more.
        self._run = functools.partial(group.run, compiler_options=self._options)
        # All arithmetic needs that to be reproducible, except plain addition, which rounds alike in any program.
        self.run_small = run_small = functools.partial(self._run, single_device=reproducible)
        # It must not refer to `self`, or its memory would be held until Python next looks for cycles.
        self._workspace = Workspace(lambda shapes: run_small(workspace.zeros, shapes, group.replicate(0), static=(0,)))
        self._is_decoder, self._given = isinstance(model, Model), model
        model = model.for_device(device) if self._is_decoder else model
        self._model_options = model.kernels.compiler_options + offline_options(device) if self._is_decoder else ()
        is_sharded = self._is_decoder and model.mesh is not None
        self._placement = ShardedBase(group, model) if is_sharded else Replicated(group, model, reproducible)
        self._teachers: dict[Teacher, Teacher] = {}  # Each as it was given, and as it is placed.

    @property
    def model(self) -> Any:
        return self._placement.model

    def set_remat(self, remat: str | None) -> None:
        if remat and remat != self.model.remat:
            self._placement.model = dataclasses.replace(self.model, remat=remat)

    @property
    def concurrent_batches(self) -> int:
        """How many micro-batches a device runs at once. Each takes working memory of its own."""
        is_lean = not self._is_decoder or self.model.remat in ("full", "offload")
        return 1 if is_lean or self.group.size > 1 or self.model.mesh else self.model.kernels.concurrent_batches

    def copies(self, adapter: Any) -> list[tuple[Any, Any, Any]]:
        """Each of this process's devices with its base and its slice of `adapter`, or the first with a sharded base."""
        if self.model.mesh is not None:
            places = [(self.group.local[0], copy.copy(self.model), self.group.as_shared(adapter))]
        else:
            # A lone device's part of a step's result still names the mesh, for which sampling would be compiled again.
            parts = [(device, *local_part((self.model, adapter), device)) for device in self.group.local]
            places = [(device, model, jax.device_put(own, device)) for device, model, own in parts]
        return [(device, model.as_copy_of(self._given), own) for device, model, own in places]

    def _settings(self, program: Callable[..., Any]) -> dict[str, Any]:
        options = tuple(dict(self._model_options + self._options).items())
        if self.compares_passes and self._is_decoder and self.model.dtype != np.float32:
            # XLA skips a rounding where that suits its fusions, which differ from one program to the next.
            options += (("xla_allow_excess_precision", False),)
        # A step's seed is the same on every device, and its buffers are overwritten.
        shared = (1, 3) if program in (gradients, _with_activations) else (1,)
        return {"compiler_options": options, "shared": shared, "donate": (6,) if program is gradients else ()}

    def start(self, program: Callable[..., Any], static: Any, *args: Any) -> Any:
        """Start `program(static, model, *args)` on every device."""
        placement, static = self._placement_for(static)
        result = placement.run(program, static, *args, **self._settings(program))
        return result if type(placement) is type(self._placement) else jax.block_until_ready(result)

    def trace(self, program: Callable[..., Any], static: Any, *args: Any) -> Any:
        placement, static = self._placement_for(static)
        return placement.trace(program, static, *args, **self._settings(program))

    def _placement_for(self, static: Any) -> tuple[Replicated | ShardedBase, Any]:
        """A teacher's weights go beside the base's, and the objective that programs are kept by goes without them."""
        if (teacher := teacher_of(static)) is None:
            return self._placement, static
        if teacher.is_sharded and self._reproducible:
            raise InputError("reproducible cannot be used with a sharded teacher. Leave one of them out.")
        if teacher not in self._teachers:
            model = teacher.model and teacher.model.for_device(self.group.local[0])
            parts = model if teacher.is_sharded else self.group.share(model), self.group.share(teacher.adapter)
            self._teachers[teacher] = Teacher.tree_unflatten(None, parts)
        both, placement = Taught(self.model, self._teachers[teacher]), copy.copy(self._placement)
        placement.model = both
        if teacher.is_sharded or self.model.mesh is not None:
            placement = ShardedBase(self.group, self.group.across_processes(both))
        return placement, static.with_teacher(None)

    def _each(self, start: Callable[[Any], Any], batches: Sequence[Any], adapter: Any) -> Iterator[Any]:
        """The results of `start`. The host stays one micro-batch ahead of the devices, so that a hang shows in time."""
        previous, at_once = None, self.concurrent_batches
        for result in self._placement.each(lambda batch: start(self._split(batch, adapter)), batches, at_once):
            jax.block_until_ready(previous)
            self.beat()
            yield (previous := result)

    def _split(self, batch: Any, adapter: Any, *, blank: bool = False) -> Any:
        """A micro-batch on the devices. Its images are large, so only now are they added, or zeros if `blank`."""
        if getattr(batch, "images", None) is None:
            return self.group.split(batch)
        group, share = self.group, len(batch.row) // self.group.size
        rows = [] if blank else [row for row in range(len(batch.row)) if group.devices[row // share] in group.local]
        if adapts_tower(adapter):
            side, grain = self.model.config.tower.side, grain_of(self.model)
            return group.split(with_patches(batch, side, grain, rows, full=blank or self._reproducible))
        return group.split(self._encoder.attach(batch, rows))

    @functools.cached_property
    def _encoder(self) -> ImageEncoder:
        return ImageEncoder(self._given, devices=self.group.local)

    def results(self, program: Callable[..., Any], static: Any, adapter: Any, batches: Sequence[Any]) -> list[Any]:
        """Those of a program without gradients for each micro-batch, on the host, with an entry for each device."""
        started = list(self._each(functools.partial(self.start, program, static, adapter), batches, adapter))
        return list(map(self.group.fetch_all, started))

    def sum_gradients(
        self, objective: Any, learner: Learner, batches: Sequence[Any], *, seed: int, method: str = "xla"
    ) -> tuple[Sums, float]:
        """The sums over all micro-batches and devices, once they are ready, and the seconds spent exchanging them."""
        if not batches:
            return self._run(_zero_sums, learner.adapter), 0.0
        if self.concurrent_batches > 1 and not self._reproducible:
            # Planning compiled the longest, so at the start one thread can work while the other compiles.
            batches = sorted(batches, key=lambda batch: -batch.tokens.size if hasattr(batch, "tokens") else 0)
        differentiate = functools.partial(self._gradients, objective, learner, self.group.share(np.uint32(seed)))
        pending, seconds, is_alone = None, 0.0, self.group.size == 1
        for sums in self._each(differentiate, batches, learner.adapter):
            pending = self._run(step.no_sums, sums) if pending is None else pending
            if self._reproducible and not is_alone:
                pending, taken = self._exchange(_accumulate_in_order, pending, sums, donate=(0,))
                seconds += taken
            else:
                pending = self._run(step.accumulate, pending, sums, donate=(0,))
        assert pending is not None
        if self._reproducible or is_alone:
            return jax.block_until_ready(pending.acc_grads), seconds
        return self._exchange(axis.all_reduce, pending.acc_grads, "sum", method, static=(1, 2), donate=(0,))

    def _gradients(self, objective: Any, learner: Learner, seed: Any, batch: Any) -> Sums:
        shapes = self._buffer_shapes(objective, learner, seed, batch)
        arguments = learner.adapter, seed, learner.step, batch, self._workspace.take(shapes), learner.scale
        sums, buffers = self.start(gradients, objective, *arguments)
        # Waiting keeps another thread from taking buffers that are still in use.
        self._workspace.give_back(shapes, jax.block_until_ready(buffers))
        return sums

    def back_off(self, rule: UpdateRule, scale: LossScale, sums: Sums, *, step: int) -> tuple[LossScale, bool]:
        """The loss scale to go on with, and whether `sums` overflowed. No scale can mend a forward pass that did."""
        check_forward(
            self.model, np.fmin.reduce(self.group.fetch(sums.loss.total), axis=None), f"The loss of step {step}"
        )
        scale, overflowed = self.run_small(type(rule).backed_off, rule, scale, sums, shared=(0,))
        return scale, bool(self.group.fetch(overflowed))

    def apply(self, rule: UpdateRule, learner: Learner, sums: Sums, scale: LossScale | None) -> tuple[Learner, Any]:
        """The new learner, which overwrites the old one, and its statistics."""
        return self.run_small(step.apply_rule, rule, learner, step.without_metrics(sums), scale, **_APPLYING)

    def compile_apply(self, rule: UpdateRule, adapter: Any) -> None:
        """Compile what `apply` runs for such an adapter. It takes no memory on the devices."""
        if self._reproducible:  # Each device compiles its own, when it first runs.
            return
        learner, sums = self.group.outline(jax.eval_shape(lambda own: (rule.start(own), _zero_sums(own)), adapter))
        settings = {"compiler_options": self._options, **_APPLYING}
        self.group.trace(step.apply_rule, rule, learner, sums, learner.scale, **settings).lower().compile()

    def _exchange(self, collective: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
        # Waiting first keeps the computing out of the time, and XLA aborts when one CPU device waits long for another.
        jax.block_until_ready(args)
        started = time.perf_counter()
        result = jax.block_until_ready(self._run(collective, *args, **options))
        return result, time.perf_counter() - started

    def _buffer_shapes(self, objective: Any, learner: Learner, seed: Any, batch: Any) -> Shapes:
        """Those of the workspace for a placed micro-batch, if it is to have one."""
        is_single = (self._reproducible or self.group.size == 1) and self._is_decoder and self.model.mesh is None
        if not (is_single and self.model.kernels.reuses_activations and isinstance(objective, Objective)):
            return ()
        config, slots = self.model.config, math.prod(batch.tokens.shape[1:]) if hasattr(batch, "tokens") else 0
        if slots * config.hidden_size * config.num_hidden_layers < workspace.LEAST_STATES:
            return ()
        traced = self.trace(_with_activations, objective, learner.adapter, seed, learner.step, batch, learner.scale)
        return tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in traced.out_info[1])

    def compile_step(self, objective: Any, learner: Learner, batch: Any) -> Any:
        """The program that `sum_gradients` runs for a micro-batch."""
        batch, seed = self._split(batch, learner.adapter, blank=True), self.group.share(np.uint32(0))
        buffers = self.group.outline(self._buffer_shapes(objective, learner, seed, batch))
        traced = self.trace(gradients, objective, learner.adapter, seed, learner.step, batch, buffers, learner.scale)
        return traced.lower().compile()

    def compile_ahead(self, objective: Any, learner: Learner, batches: Sequence[Any]) -> None:
        """Compile what updates with micro-batches of these shapes, or with none, will run."""
        self.sum_gradients(objective, learner, [], seed=0)
        for batch in batches:
            placed, seed = self._split(batch, learner.adapter, blank=True), self.group.share(np.uint32(0))
            if self._reproducible and len(self.group.local) > 1:  # Each device compiles its own, when it first runs.
                self._gradients(objective, learner, seed, placed)
            else:
                self.compile_step(objective, learner, batch)
                shapes = self._buffer_shapes(objective, learner, seed, placed)
                self._workspace.give_back(shapes, self._workspace.take(shapes))
            self.beat()
