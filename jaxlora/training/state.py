"""A state and a pure step, for people who write their own loop."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxlora.batch import Array, Batch
from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number
from jaxlora.kernels import Kernels, default_device
from jaxlora.kernels.compiling import KernelJit
from jaxlora.lora.adapter import vocabulary_of
from jaxlora.models.decoder import check_tokens
from jaxlora.models.model import Model
from jaxlora.objectives.base import Loss
from jaxlora.parallel import all_reduce
from jaxlora.runs import checkpoints, fingerprint
from jaxlora.storage import checkpoint_files, store
from jaxlora.storage.files import PathLike
from jaxlora.training import step
from jaxlora.training.config import TrainConfig, checked_config
from jaxlora.training.executor import determinism
from jaxlora.training.loss_scale import LossScale, check_forward, first_scale, is_float16
from jaxlora.training.optimizer import Optimizer, make_optimizer
from jaxlora.training.step import Learner, Stats, Sums
from jaxlora.training.task import checked_objective, prepared


@struct.dataclass(repr=False)
class TrainState(Summarised):
    """Everything that `train_step` carries from one call to the next. Its structure never changes."""

    learner: Learner
    pending: optax.MultiStepsState  # The sums of the micro-batches since the last update.
    reference: Any  # The starting adapter, for an objective that compares with it.
    seed: Array
    accumulate: Array
    optimizer: Optimizer
    objective: Any = struct.field(pytree_node=False)
    remat: str | None = struct.field(pytree_node=False)

    @property
    def adapter(self) -> Any:
        return self.learner.adapter

    @property
    def step(self) -> Array:
        """Updates so far, skipped ones included."""
        return self.learner.step

    def _summary(self) -> Mapping[str, object]:
        return {"step": self.step, "accumulated": f"{self.pending.mini_step} of {self.accumulate}"}


def init_state(
    model: Any,
    adapter: Any,
    config: TrainConfig | None = None,
    *,
    objective: Any = "sft",
    optimizer: optax.GradientTransformation | None = None,
    accumulate: int = 1,
) -> TrainState:
    """Prepare your own training loop over `train_step`.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: The adapter to start from. It is not changed.
        config: Of this, the optimiser's settings, `seed` and `remat` apply, and `steps` gives the schedule's length.
        objective: "sft", "dpo", "reward", an object from `jaxlora.objectives`, or your own function.
        optimizer: An optax transformation in place of AdamW.
        accumulate: The optimiser steps once in this many calls of `train_step`.

    Returns:
        The `TrainState` before the first `train_step`.

    Example:
        >>> state = jl.init_state(model, adapter, jl.TrainConfig(learning_rate=1e-3), accumulate=2)
    """
    config = checked_config(config)
    check_number("accumulate", accumulate, whole=True, least=1)
    if config.steps is None and (config.schedule != "constant" or 0 < config.warmup < 1):
        raise InputError("This schedule depends on the length of the run; set steps in the TrainConfig.")
    objective = checked_objective(objective)
    if objective.needs_the_loop:
        raise InputError("For KTO and GRPO, an update's examples depend on the adapter. Use train, with callbacks.")
    adapter = prepared(model, adapter, objective, config.seed)
    rule = make_optimizer(config, config.steps or 1, adapter, optimizer)
    learner, pending = _start(adapter, rule, first_scale(model))
    reference = adapter if objective.needs_reference else None
    seed, calls = np.array(config.seed, np.uint32), np.array(accumulate, np.int32)
    return TrainState(learner, pending, reference, seed, calls, rule, objective.given, config.remat)


@jax.jit
def _start(adapter: Any, optimizer: Optimizer, scale: LossScale | None) -> tuple[Learner, optax.MultiStepsState]:
    return step.new_learner(adapter, optimizer, scale), step.no_sums(Sums(Loss(jnp.zeros(()), jnp.zeros(())), adapter))


def train_step(
    model: Any, state: TrainState, batch: Any, *, update: bool | None = None, axis_name: str | None = None
) -> tuple[TrainState, Stats]:
    """Take in one micro-batch, and update the adapter if that is due. It is pure, compiled, and donates nothing.

    Args:
        model: The model that `init_state` was given.
        state: From `init_state` or the last `train_step`.
        batch: For a model from `load_model`, a `Batch` or token ids [B, T] without padding, in which every token but
            the first is a label. For another model it is whatever the objective reads.
        update: Whether the optimiser steps now. None counts the calls up to `accumulate` instead.
        axis_name: Inside `jax.pmap`, the name of the mapped axis.

    Returns:
        The new state, whose `adapter` is the one trained so far, and statistics: `loss` (the mean over the update so
        far), `stepped`, `skipped`, `grad_norm` and this micro-batch's `metrics`, in float16 with the `loss_scale`.

    Example:
        >>> state, stats = jl.train_step(model, state, token_ids)
    """
    if not isinstance(state, TrainState):
        raise InputError(f"Expected a state from init_state, not a {type(state).__name__}.")
    if isinstance(model, Model):
        model = dataclasses.replace(model, remat=state.remat or model.remat)
        batch = _checked_batch(vocabulary_of(model, state.adapter), state.objective, batch)
    elif checked_objective(state.objective).kind is not None:
        raise InputError("The built-in objectives need a model from load_model; give init_state your own objective.")
    if is_float16(model) != (state.learner.scale is not None):
        raise InputError("Only a model in float16 has a loss scale in its state. Give init_state this same model.")
    state, stats = _train_step(_with_kernels(model), state, batch, update, axis_name)
    if not isinstance(stats.loss, jax.core.Tracer):
        check_forward(model, stats.loss, "The loss")
    return state, stats


def _checked_batch(vocabulary: int, objective: Any, batch: Any) -> Any:
    kind = checked_objective(objective).kind
    if isinstance(batch, Batch):
        check_tokens(vocabulary, batch.tokens)
        return batch
    if kind not in (None, "sft"):
        raise InputError("This objective needs pairs or labels; give it a Batch from jaxlora.batches.")
    if kind is None and isinstance(batch, Mapping | tuple):
        return batch
    tokens = check_tokens(vocabulary, batch)
    if tokens.ndim not in (1, 2) or tokens.shape[-1] < 2:
        raise InputError(f"Token ids must have shape [B, T] with T at least 2, not {list(tokens.shape)}.")
    return _whole_rows(tokens)


@jax.jit
def _whole_rows(tokens: jax.Array) -> Batch:
    """One sequence in each row."""
    tokens = jnp.atleast_2d(tokens)
    rows, length = tokens.shape
    slots = jnp.broadcast_to(jnp.arange(length), tokens.shape)
    index, value = jnp.zeros((rows, 1), jnp.int32), jnp.zeros((rows, 1))
    return Batch(
        row=jnp.arange(rows),
        tokens=tokens,
        positions=slots,
        end=jnp.full_like(slots, length),
        label_slot=slots[:, :-1],
        label_token=tokens[:, 1:],
        label_weight=jnp.ones((rows, length - 1)),
        label_sequence=jnp.zeros_like(slots[:, 1:]),
        sequence_id=jnp.arange(rows)[:, None],
        last_slot=slots[:, -1:],
        reference=value,
        chosen=index,
        rejected=index,
        margin=value,
        pair_weight=value,
    )


@struct.dataclass
class _Compiled:
    """Any model, with the kernels whose options its step is compiled with."""

    model: Any
    kernels: Kernels = struct.field(pytree_node=False)


def _with_kernels(model: Any) -> _Compiled:
    own = model.kernels if isinstance(model, Model) else Kernels(compiler_options=determinism(model, default_device()))
    return _Compiled(model, own)


@functools.partial(KernelJit, static_argnums=4)
def _train_step(
    compiled: _Compiled, state: TrainState, batch: Any, due: Any, axis_name: str | None
) -> tuple[TrainState, Stats]:
    model = compiled.model
    key = step.dropout_key(state.seed, state.step, state.pending.mini_step)
    if state.reference is not None:
        batch = batch.replace(reference=state.objective.reference(model, state.reference, batch))
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))

    def differentiate(scale: LossScale | None) -> Sums:
        sums, _ = step.differentiate(state.objective, model, state.adapter, batch, key, scale)
        return sums if axis_name is None else all_reduce(sums, axis_name=axis_name)

    scale, sums = _without_overflow(differentiate, state.learner.scale)
    before = dataclasses.replace(state.learner, scale=scale)
    # Which metrics there are is not known until now, so they cannot be part of a state that keeps its structure.
    metrics = {name: step.mean(value, sums.loss.weight) for name, value in sums.loss.metrics.items()}
    pending = step.accumulate(state.pending, Sums(Loss(sums.loss.total, sums.loss.weight), sums.gradients))
    total: Sums = pending.acc_grads

    def update() -> tuple[Learner, Stats, optax.MultiStepsState]:
        return *step.apply(state.optimizer, before, total), step.no_sums(total)

    def wait() -> tuple[Learner, Stats, optax.MultiStepsState]:
        no, loss = jnp.array(False), step.mean(total.loss.total, total.loss.weight)
        return before, Stats(loss, stepped=no, skipped=no, grad_norm=jnp.zeros_like(loss), metrics={}), pending

    learner, stats, left = jax.lax.cond(pending.mini_step >= state.accumulate if due is None else due, update, wait)
    stats = step.with_scale(dataclasses.replace(stats, metrics=metrics), scale)
    return dataclasses.replace(state, learner=learner, pending=left), stats


def _without_overflow(
    differentiate: Callable[[LossScale | None], Sums], scale: LossScale | None
) -> tuple[LossScale | None, Sums]:
    """The first loss scale from `scale` down that gives finite gradients, and the sums at that scale."""
    if scale is None:
        return None, differentiate(None)

    def attempt(last: tuple[LossScale, jax.Array, Sums]) -> tuple[LossScale, jax.Array, Sums]:
        sums = differentiate(last[0])
        return *last[0].backed_off(sums.loss, sums.gradients), sums

    nothing = optax.tree.zeros_like(jax.eval_shape(differentiate, scale))
    found, _, sums = jax.lax.while_loop(lambda last: last[1], attempt, (scale, jnp.array(True), nothing))
    return found.unless_lowest(scale), sums


def save_state(state: TrainState, folder: PathLike) -> None:
    """Write the state of your own loop, atomically and with checksums, for `load_state` to read.

    Args:
        state: From `init_state` or `train_step`.
        folder: Where to write. An earlier state there is replaced.

    Example:
        >>> jl.save_state(state, "state")
    """
    if not isinstance(state, TrainState):
        raise InputError(f"Expected a state from init_state, not a {type(state).__name__}.")
    arrays = store.flatten({"learner": state.learner, "pending": state.pending, "start": state.reference})
    store.save(folder, arrays, {"fingerprints": _fingerprints(state)}, kind=checkpoint_files.FORMAT["kind"], version=1)


def load_state(folder: PathLike, like: TrainState) -> TrainState:
    """Read the state of your own loop.

    Args:
        folder: What `save_state` wrote, or a checkpoint that `train` wrote. A checkpoint gives its adapter and
            optimiser state, with nothing accumulated.
        like: A state from `init_state` with the same arguments as the saved one. It says what to expect.

    Returns:
        The saved `TrainState`, ready for `train_step`.

    Example:
        >>> state = jl.load_state("state", jl.init_state(model, adapter, config))
    """
    if not isinstance(like, TrainState):
        raise InputError(f"Expected a state from init_state, not a {type(like).__name__}.")
    arrays, metadata = checkpoint_files.read(folder)
    # The model may have another dtype than it had, and then the loss scale is dropped or starts afresh.
    scale = store.flatten({"learner": {"loss_scale": like.learner.scale}})
    arrays = scale | {name: x for name, x in arrays.items() if scale or not name.startswith("learner/loss_scale/")}
    wanted = {"learner": like.learner, "pending": like.pending, "start": like.reference}
    saved = metadata["fingerprints"]
    if "progress" in metadata:
        saved = {"lora_config": saved["lora_config"]}  # With another alpha, the same arrays are another adapter.
        found = {"learner": checkpoints.section(arrays, "learner", like.learner), "start": like.reference}
        found["pending"] = jax.tree.map(np.zeros_like, like.pending)
    else:
        found = store.restore(wanted, arrays)
    if changed := fingerprint.differences(saved, _fingerprints(like)):
        raise InputError(f"{folder} was saved with other settings: {'; '.join(changed)}. Use the same ones.")
    found = jax.device_put(found)
    return dataclasses.replace(like, learner=found["learner"], pending=found["pending"], reference=found["start"])


def _fingerprints(state: TrainState) -> dict[str, Any]:
    rule = state.optimizer
    settings = {"seed": int(state.seed), "accumulate": int(state.accumulate)} | rule.settings()
    return checkpoints.recipe(state.adapter, state.objective, rule.custom) | {"config": settings}
