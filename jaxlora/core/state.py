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

from jaxlora.batch import Array, Batch, refuse_packed_tokens
from jaxlora.config import TrainConfig, checked_config
from jaxlora.core import fingerprint, step
from jaxlora.core.formats import report_ending, run_format
from jaxlora.core.inputs import check_data, check_trainable
from jaxlora.core.loss_scale import LossScale, check_forward, first_scale, is_float16
from jaxlora.core.optimizer import Optimizer, default_rate, make_optimizer
from jaxlora.core.programs import determinism
from jaxlora.core.step import Learner, Stats, Sums, UpdateRule
from jaxlora.core.token_rows import with_token_rows
from jaxlora.data import Dataset
from jaxlora.data.pack.loader import ORIGINS
from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number, logger
from jaxlora.kernels import Kernels, default_device
from jaxlora.kernels.compiling import KernelJit, is_outermost
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.lora.chat_format import ChatFormat, with_format
from jaxlora.lora.earlier_towers import LEFT_OUT, as_read_then, is_left_out
from jaxlora.models.decoder import check_tokens, checked_for
from jaxlora.models.model import Model
from jaxlora.objectives import GRPO, KTO
from jaxlora.objectives.base import Loss, as_given
from jaxlora.objectives.named import checked_objective
from jaxlora.objectives.teacher import teacher_of
from jaxlora.parallel import all_reduce
from jaxlora.storage import checkpoint_files, store
from jaxlora.storage.files import PathLike


@struct.dataclass(repr=False)
class TrainState(Summarised):
    """Everything that `train_step` carries from one call to the next. Under jit, its structure never changes."""

    learner: Learner
    pending: optax.MultiStepsState  # The sums of the micro-batches since the last update.
    reference: Any  # The starting adapter, for an objective that compares with it.
    seed: Array
    accumulate: Array
    optimizer: Optimizer
    lacks_data: Array  # Whether it has taken a packed batch whose data set is unknown.
    has_default_rate: Array  # If so, `load_state` gives it the saved one.
    objective: Any = struct.field(pytree_node=False)
    remat: str | None = struct.field(pytree_node=False)
    format: ChatFormat | None = struct.field(pytree_node=False)
    knows_data: bool = struct.field(pytree_node=False)  # Whether `format` is that of the data.

    @property
    def adapter(self) -> Any:
        if not isinstance(self.learner.adapter, Adapter) or isinstance(self.lacks_data, jax.core.Tracer):
            return self.learner.adapter
        lacks_data = not self.knows_data and bool(np.any(self.lacks_data))
        return with_format(self.learner.adapter, self.format, lacks_data=lacks_data)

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
    objective: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    accumulate: int = 1,
    data: Dataset | None = None,
) -> TrainState:
    """Prepare your own training loop over `train_step`.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: The adapter to start from. It is not changed.
        config: Of this, the optimiser's settings, `seed` and `remat` apply, and `steps` gives the schedule's length.
        objective: "sft", "dpo", "reward", an object from `jaxlora.objectives`, or your own function. By default,
            the one that `data` was read for, or "sft".
        optimizer: An optax transformation in place of AdamW.
        accumulate: The optimiser steps once in this many calls of `train_step`.
        data: What the batches will come from. The adapter gets its format, and rows for its new tokens.

    Example:
        >>> state = jl.init_state(model, adapter, jl.TrainConfig(learning_rate=1e-3), accumulate=2)
    """
    config = checked_config(config)
    check_number("accumulate", accumulate, whole=True, least=1)
    if config.steps is None and config.needs_length:
        raise InputError("This schedule depends on the length of the run; set steps in the TrainConfig.")
    check_trainable(adapter)
    objective = checked_objective(objective, data, adapter).for_data(adapter, data)
    if teacher_of(objective):
        raise InputError("train_step cannot place a teacher's weights. Use train, or a Trainer for your own loop.")
    if isinstance(objective, KTO | GRPO):
        raise InputError("For KTO and GRPO, an update's examples depend on the adapter. Use train, or a Trainer.")
    adapter = with_token_rows(model, objective.prepare(model, adapter, config.seed), data)
    if data is not None:
        check_data(model, adapter, objective, data)
    report_ending(data, adapter)
    has_default_rate = np.array(config.learning_rate is None)
    config = config.with_default_rate(default_rate(objective, optimizer))
    rule = UpdateRule(make_optimizer(config, config.steps or 1, adapter, optimizer), first_scale=first_scale(model))
    learner, pending = _start(rule, adapter)
    reference = adapter if objective.needs_reference else None
    seed, calls = np.array(config.seed, np.uint32), np.array(accumulate, np.int32)
    settings = as_given(objective), config.remat, run_format(model, adapter, data, objective), data is not None
    arrays = learner, pending, reference, seed, calls, rule.optimizer, np.array(False), has_default_rate
    return TrainState(*arrays, *settings)


@jax.jit
def _start(rule: UpdateRule, adapter: Any) -> tuple[Learner, optax.MultiStepsState]:
    return rule.start(adapter), step.no_sums(Sums(Loss(jnp.zeros(()), jnp.zeros(())), adapter))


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
        state = _with_data(model, state, batch)
        if isinstance(batch, Batch):
            model = checked_for(model, state.learner.adapter, batch)
        else:
            batch = _checked_batch(vocabulary_of(model, state.learner.adapter), state.objective, batch)
    elif checked_objective(state.objective).kind is not None:
        raise InputError("The built-in objectives need a model from load_model; give init_state your own objective.")
    if is_float16(model) != (state.learner.scale is not None):
        raise InputError("Only a model in float16 has a loss scale in its state. Give init_state this same model.")
    bare = dataclasses.replace(state, format=None, knows_data=False)  # So that all formats share one program.
    after, stats = _train_step(_with_kernels(model), bare, batch, update, axis_name)
    if not isinstance(stats.loss, jax.core.Tracer):
        check_forward(model, stats.loss, "The loss")
    return dataclasses.replace(state, learner=after.learner, pending=after.pending), stats


def _with_data(model: Model, state: TrainState, batch: Any) -> TrainState:
    """A batch that comes straight from `batches` says what its data is. One that is traced or copied cannot."""
    if state.knows_data or not isinstance(batch, Batch):
        return state
    if (data := ORIGINS.get(id(batch))) is None or not is_outermost():
        return dataclasses.replace(state, lacks_data=np.array(True))
    adapter = state.learner.adapter
    if data.tokenizer and data.tokenizer.new_tokens and with_token_rows(model, adapter, data) is not adapter:
        raise InputError("This data has new tokens, for which the adapter needs rows. Give it to init_state as data.")
    found = data.format_over(state.format, has_head=adapter.has_head, padding=adapter.head_padding)
    return dataclasses.replace(state, format=found, knows_data=True)


def _checked_batch(vocabulary: int, objective: Any, batch: Any) -> Any:
    kind = checked_objective(objective).kind
    if kind not in (None, "sft"):
        raise InputError("This objective needs pairs or labels; give it a Batch from jaxlora.batches.")
    if kind is None and isinstance(batch, Mapping | tuple):
        return batch
    refuse_packed_tokens(batch)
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
        reference=None,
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
        batch = batch.replace(reference=checked_objective(state.objective).reference(model, state.reference, batch))
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))

    def differentiate(scale: LossScale | None) -> Sums:
        sums, _ = step.differentiate(state.objective, model, state.learner.adapter, batch, key, scale)
        return sums if axis_name is None else all_reduce(sums, axis_name=axis_name)

    scale, sums = _without_overflow(differentiate, state.learner.scale)
    before = dataclasses.replace(state.learner, scale=scale)
    # Which metrics there are is not known until now, so they cannot be part of a state that keeps its structure.
    pending = step.accumulate(state.pending, step.without_metrics(sums))
    total: Sums = pending.acc_grads

    def update() -> tuple[Learner, Stats, optax.MultiStepsState]:
        return *UpdateRule(state.optimizer).apply(before, total), step.no_sums(total)

    def wait() -> tuple[Learner, Stats, optax.MultiStepsState]:
        no, loss = jnp.array(False), step.mean(total.loss.total, total.loss.weight)
        return before, Stats(loss, stepped=no, skipped=no, grad_norm=jnp.zeros_like(loss), metrics={}), pending

    learner, stats, left = jax.lax.cond(pending.mini_step >= state.accumulate if due is None else due, update, wait)
    stats = step.with_scale(dataclasses.replace(stats, metrics=step.mean_metrics(sums.loss)), scale)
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
    metadata = {"fingerprints": _fingerprints(state), "lacks_data": bool(np.any(state.lacks_data))}
    metadata |= {"format": state.format and state.format.to_json()} if state.knows_data else {}
    store.save(folder, arrays, metadata, kind=checkpoint_files.FORMAT["kind"], version=1)


def load_state(folder: PathLike, like: TrainState) -> TrainState:
    """Read the state of your own loop.

    Of the objective, only the name and a dataclass's fields are compared with those that were saved.

    Args:
        folder: What `save_state` wrote, or a checkpoint that `train` wrote. A checkpoint gives its adapter and
            optimiser state, with nothing accumulated.
        like: A state from `init_state` with the same arguments as the saved one. It says what to expect.

    Example:
        >>> state = jl.load_state("state", jl.init_state(model, adapter, config))
    """
    if not isinstance(like, TrainState):
        raise InputError(f"Expected a state from init_state, not a {type(like).__name__}.")
    arrays, metadata = checkpoint_files.read(folder)
    if is_left_out(like.learner.adapter, saved := metadata["fingerprints"]):
        logger.warning(LEFT_OUT)
        like = jax.tree.map(lambda x: as_read_then(x, saved), like, is_leaf=lambda x: isinstance(x, Adapter))
    # The model may have another dtype than it had, and then the loss scale is dropped or starts afresh.
    scale = store.flatten({"learner": {"loss_scale": like.learner.scale}})
    arrays = scale | {name: x for name, x in arrays.items() if scale or not name.startswith("learner/loss_scale/")}
    wanted = {"learner": like.learner, "pending": like.pending, "start": like.reference}
    if "progress" in metadata:
        saved = {"lora_config": saved["lora_config"]}  # With another alpha, the same arrays are another adapter.
        found = {"learner": checkpoint_files.section(arrays, "learner", like.learner), "start": like.reference}
        found["pending"] = jax.tree.map(np.zeros_like, like.pending)
    else:
        found = store.restore(wanted, arrays)
        if np.all(like.has_default_rate):
            rate = np.array(saved["config"]["learning_rate"], np.float32)
            like = dataclasses.replace(like, optimizer=dataclasses.replace(like.optimizer, learning_rate=rate))
    if changed := fingerprint.differences(saved, _fingerprints(like)):
        raise InputError(f"{folder} was saved with other settings: {'; '.join(changed)}. Use the same ones.")
    found, like = (
        jax.device_put(found),
        dataclasses.replace(like, lacks_data=np.array(metadata.get("lacks_data", False))),
    )
    if "format" in metadata and not like.knows_data:
        chat_format = metadata["format"] and ChatFormat.from_json(metadata["format"])
        like = dataclasses.replace(like, format=chat_format, knows_data=True)
    return dataclasses.replace(like, learner=found["learner"], pending=found["pending"], reference=found["start"])


def _fingerprints(state: TrainState) -> dict[str, Any]:
    rule = state.optimizer
    settings = {"seed": int(state.seed), "accumulate": int(state.accumulate)} | rule.settings()
    return fingerprint.recipe(state.learner.adapter, state.objective, rule.custom) | {"config": settings}
