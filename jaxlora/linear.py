"""Fitting y = W x + alpha * A (B x) to vectors, with W [out, in] frozen, A [out, r] and B [r, in].

W x never changes, so it is taken from the targets once and every step costs only the low-rank products.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlora.arrays import check_finite, float32, numeric
from jaxlora.display import Summarised
from jaxlora.errors import InputError, TrainingError, check_number

__all__ = ["LinearFit", "LinearState", "fit", "init_state", "train_batch"]

# A function of the learning rate, such as `optax.adam`, or an optimiser that is already built and has its own rate.
Optimizer: TypeAlias = Callable[[Any], optax.GradientTransformation] | optax.GradientTransformation
Factors = tuple[jax.Array, jax.Array]
Rows = tuple[jax.Array, jax.Array]  # Inputs, and their targets less W x.

_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)  # Or a GPU would round to TF32.
_apart = jax.lax.optimization_barrier  # Keeps a transposition out of a product, where it would pick a slower kernel.
_SMALL_BATCH = 2**17  # Up to this many numbers, waking a second thread costs more than an elementwise pass over them.


class _Problem(NamedTuple):
    base: Any
    A: Any
    B: Any
    inputs: Any
    targets: Any


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LinearState(Summarised):
    """The factors after `step` updates, and the data on the device, which all later states share."""

    A: jax.Array
    B: jax.Array
    step: int
    batch_size: int
    _optimizer: Optimizer
    _moments: optax.OptState
    _inputs: jax.Array
    _residuals: jax.Array

    def _summary(self) -> dict[str, object]:
        return {**_shapes(self.A, self.B), "samples": len(self._inputs), "step": self.step}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LinearFit(Summarised):
    """`losses` has each epoch's mean squared error. `samples_per_second` leaves out `compile_seconds`.

    `A` and `B` are NumPy arrays. The error is a mean over samples and outputs, with each batch measured before its
    update. `compile_seconds` is near zero once the same shapes, `batch_size`, `epochs`, `shuffle` and `optimizer` have
    been seen.
    """

    A: np.ndarray
    B: np.ndarray
    losses: np.ndarray
    samples_per_second: float
    compile_seconds: float

    def _summary(self) -> dict[str, object]:
        progress = {"epochs": len(self.losses), "loss": f"{self.losses[0]:.4g} to {self.losses[-1]:.4g}"}
        return {**_shapes(self.A, self.B), **progress, "samples/s": f"{self.samples_per_second:,.0f}"}


def fit(
    base: Any,
    A: Any,
    B: Any,
    inputs: Any,
    targets: Any,
    *,
    alpha: float,
    learning_rate: float | None = None,
    batch_size: int,
    epochs: int,
    shuffle: bool = False,
    seed: int = 0,
    optimizer: Optimizer = optax.sgd,
) -> LinearFit:
    """Fit y = W x + alpha * A (B x) by training copies of `A` and `B`, all the epochs in one compiled program.

    The objective is half the squared error, summed over outputs and averaged over the batch.

    NumPy, JAX and torch arrays are converted to float32, and are never changed. If the loss stops being finite, this
    raises `TrainingError`. Build an optimiser once, since each new one compiles again.

    Args:
        base: The frozen matrix W, [out, in].
        A: The starting value of the factor that is applied second, [out, r].
        B: The starting value of the factor that is applied first, [r, in]. `A` and `B` cannot both be zero.
        inputs: The vectors x, [N, in].
        targets: The vectors y, [N, out].
        alpha: The scale of the low-rank term. It is not divided by the rank.
        learning_rate: It is required, unless the optimiser is already built and so has its own. Then leave it out.
        batch_size: The number of samples in an update. An epoch's last batch may be short.
        epochs: How many times to go through the samples.
        shuffle: Draw a new order for each epoch, instead of taking the samples as they come.
        seed: Sets the shuffled orders.
        optimizer: A function of the learning rate, such as `optax.adam`, or a built optimiser such as
            `optax.adam(1e-3)`. The default is plain SGD.

    Returns:
        A `LinearFit` with the trained `A` and `B`, and each epoch's mean squared error in `losses`.

    Example:
        >>> result = jl.linear.fit(W, A, B, x, y, alpha=0.5, learning_rate=0.05, batch_size=16, epochs=200)
    """
    started = time.perf_counter()
    problem = _checked(base, A, B, inputs, targets, batch_size, optimizer)
    scalars = _scalars(alpha, learning_rate, optimizer)
    check_number("epochs", epochs, whole=True, least=1)
    check_number("seed", seed, whole=True, least=0, below=2**32)
    samples = len(problem.inputs)
    sent = _for_device(problem)
    compiling = time.perf_counter()
    shapes = tuple(None if array is None else array.shape for array in sent)
    program = _compile_epochs(shapes, min(batch_size, samples), epochs, bool(shuffle), optimizer)
    compile_seconds = time.perf_counter() - compiling
    new_A, new_B, losses = map(np.array, program(sent, scalars, np.uint32(seed)))
    if not all(np.isfinite(result).all() for result in (new_A, new_B, losses)):
        _check_all_finite(problem)  # Bad data stops the first epoch, so good data is spared a pass over W.
        epoch = min(epochs, 1 + np.isfinite(losses).sum())
        raise TrainingError(f"Training diverged in epoch {epoch}. Lower learning_rate or scale the data down.")
    seconds = time.perf_counter() - started - compile_seconds
    return LinearFit(new_A, new_B, losses, samples * epochs / seconds, compile_seconds)


def init_state(
    base: Any, A: Any, B: Any, inputs: Any, targets: Any, *, batch_size: int, optimizer: Optimizer = optax.sgd
) -> LinearState:
    """Make the `LinearState` from which your own loop over `train_batch` solves the problem that `fit` does.

    Args:
        base, A, B, inputs, targets, optimizer: As for `fit`. The data is copied to the device.
        batch_size: The most indices that one `train_batch` will take.

    Example:
        >>> state = jl.linear.init_state(W, A, B, x, y, batch_size=16)
    """
    problem = _checked(base, A, B, inputs, targets, batch_size, optimizer)
    _check_all_finite(problem)
    # The caller may change its arrays once this returns.
    residuals = _residuals(_for_device(problem)).block_until_ready()
    new_A, new_B, own_inputs = jax.device_put((problem.A.copy(), problem.B.copy(), problem.inputs.copy()))
    moments = jax.eval_shape(_built(optimizer, 1.0).init, (new_A, new_B))
    blank = jax.device_put(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments))
    return LinearState(new_A, new_B, 0, batch_size, optimizer, blank, own_inputs, residuals)


def train_batch(
    state: LinearState, indices: Any, *, alpha: float, learning_rate: float | None = None
) -> tuple[LinearState, jax.Array]:
    """Make one update on the samples at `indices`. Give the new state, and their mean squared error before it.

    A state has `A`, `B` and `step`. A new `alpha`, a new rate or a short batch compiles nothing.

    Args:
        state: From `init_state` or an earlier `train_batch`. It stays usable.
        indices: From 1 to `batch_size` sample numbers, each between 0 and N - 1.
        alpha, learning_rate: As for `fit`.

    Example:
        >>> state, loss = jl.linear.train_batch(state, range(16), alpha=0.5, learning_rate=0.05)
    """
    rows, samples = numeric(indices, "indices"), len(state._inputs)
    if rows.ndim != 1 or not 1 <= len(rows) <= state.batch_size or rows.dtype.kind not in "iu":
        raise InputError(
            f"indices is {rows.dtype}{list(rows.shape)}; give from 1 to {state.batch_size} (batch_size) whole numbers."
        )
    if (outside := rows[(rows < 0) | (rows >= samples)]).size:
        raise InputError(f"indices holds {outside[0]}; there are {samples} samples, so give 0 to {samples - 1}.")
    padded = np.full(state.batch_size, -1, np.int32)
    padded[: len(rows)] = rows
    scalars = _scalars(alpha, learning_rate, state._optimizer)
    data = state._inputs, state._residuals
    (A, B), moments, loss = _train_batch(
        state._optimizer, (state.A, state.B), state._moments, state.step == 0, data, padded, scalars
    )
    return dataclasses.replace(state, A=A, B=B, step=state.step + 1, _moments=moments), loss


def _checked(base: Any, A: Any, B: Any, inputs: Any, targets: Any, batch_size: int, optimizer: Any) -> _Problem:
    problem = _Problem(*map(float32, (base, A, B, inputs, targets), _Problem._fields))
    sizes: dict[str, tuple[int, str]] = {}
    layouts = [("out", "in"), ("out", "r"), ("r", "in"), ("N", "in"), ("N", "out")]
    for name, array, axes in zip(_Problem._fields, problem, layouts, strict=True):
        if array.ndim != 2 or not array.size:
            raise InputError(f"{name} has shape {list(array.shape)}; give a matrix [{', '.join(axes)}], not empty.")
        for axis, size in zip(axes, array.shape, strict=True):
            wanted, source = sizes.setdefault(axis, (size, name))
            if size != wanted:
                raise InputError(
                    f"{name} has shape {list(array.shape)}; give [{', '.join(axes)}], where {source} makes "
                    f"{axis} = {wanted}."
                )
    if not (problem.A.any() or problem.B.any()):
        raise InputError("A and B are both zero, so neither would ever get a gradient. Start one of them at random.")
    check_number("batch_size", batch_size, whole=True, least=1)
    if not (callable(optimizer) or isinstance(optimizer, optax.GradientTransformation)):
        raise InputError(f"optimizer is {optimizer!r}; give one from optax, such as optax.adam.")
    return problem


def _check_all_finite(problem: _Problem) -> None:
    for name, array in problem._asdict().items():
        check_finite(array, name)


def _scalars(alpha: Any, learning_rate: Any, optimizer: Optimizer) -> np.ndarray:
    """[alpha, learning rate] as an array, so that new values compile nothing."""
    if not callable(optimizer):
        if learning_rate is not None:
            raise InputError(
                "This optimizer is already built and has its own rate. Leave out learning_rate, "
                "or give the function that builds it, such as optimizer=optax.adam."
            )
        learning_rate = 0.0
    # An optax schedule returns an array with no axes.
    alpha, rate = (value.item() if getattr(value, "ndim", None) == 0 else value for value in (alpha, learning_rate))
    check_number("alpha", alpha)
    check_number("learning_rate", rate, least=0)
    return np.array([alpha, rate], np.float32)


def _built(optimizer: Optimizer, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
    return optax.with_extra_args_support(optimizer(learning_rate) if callable(optimizer) else optimizer)


def _for_device(problem: _Problem) -> _Problem:
    """On a CPU, the problem with W x taken from the targets and no W: handing W to JAX costs more than the product."""
    if jax.default_backend() != "cpu":
        return problem
    with np.errstate(all="ignore"):  # What is not finite is reported later, by name.
        outputs = problem.inputs @ problem.base.T
        return problem._replace(base=None, targets=np.subtract(problem.targets, outputs, out=outputs))


@jax.jit
def _residuals(problem: _Problem) -> jax.Array:
    return problem.targets if problem.base is None else problem.targets - _matmul(problem.inputs, problem.base.T)


def _flipped(factors: Factors) -> Factors:
    """(A, B) to (A^T, B) and back. With the rank first in both, no product of a step transposes anything wide."""
    return factors[0].T, factors[1]


def _take(data: Rows, rows: jax.Array) -> Rows:
    """The data at `rows`, in which -1 is padding. It becomes zeros, which add nothing to the loss or its gradient."""
    inputs, residuals = (jnp.where(rows[..., None] >= 0, array[rows], 0) for array in data)
    return inputs, residuals


def _update(
    optimizer: optax.GradientTransformationExtraArgs,
    flipped: Factors,
    moments: optax.OptState,
    batch: Rows,
    count: jax.Array,
    alpha: jax.Array,
) -> tuple[Factors, optax.OptState, jax.Array]:
    """One step on a batch of `count` samples and padding. Also returns the squared errors [batch, out] before it."""
    inputs, residuals = batch

    def forward(up: jax.Array, down: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = _matmul(inputs, down.T)
        return hidden, _matmul(alpha * hidden, up) - residuals

    def objective(factors: Factors) -> jax.Array:
        return jnp.square(forward(*_flipped(factors))[1]).sum() / (2 * count)

    hidden, error = forward(*flipped)
    back = _apart(_matmul(error, flipped[0].T))
    products = _matmul(_apart(hidden.T), error), _matmul(_apart(back.T), inputs)
    # The optimiser sees A as the caller does; for SGD the two transpositions cancel.
    gradient = _flipped(optax.tree.scale(alpha / count, _apart(products)))
    squares = jnp.square(error)
    # Line searches and Polyak steps need the further arguments; other optimisers ignore them.
    further = {"value": squares.sum() / (2 * count), "grad": gradient, "value_fn": objective}
    change, moments = optimizer.update(gradient, moments, _flipped(flipped), **further)
    return optax.apply_updates(flipped, _flipped(change)), moments, squares


@functools.partial(jax.jit, static_argnums=0)
def _train_batch(
    optimizer: Optimizer,
    factors: Factors,
    moments: optax.OptState,
    first: jax.Array,
    data: Rows,
    rows: jax.Array,
    scalars: jax.Array,
) -> tuple[Factors, optax.OptState, jax.Array]:
    built = _built(optimizer, scalars[1])
    # Some optimisers put the rate in their first state, and the rate was not known until now.
    moments = jax.tree.map(functools.partial(jnp.where, first), built.init(factors), moments)
    count = (rows >= 0).sum(dtype=jnp.float32)
    flipped, moments, squares = _update(built, _flipped(factors), moments, _take(data, rows), count, scalars[0])
    return _flipped(flipped), moments, squares.mean(1).sum() / count


@functools.lru_cache(maxsize=32)
def _compile_epochs(
    shapes: tuple[tuple[int, ...] | None, ...], batch_size: int, epochs: int, shuffle: bool, optimizer: Optimizer
) -> jax.stages.Compiled:
    def run(problem: _Problem, scalars: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        built, samples = _built(optimizer, scalars[1]), len(problem.inputs)
        data = problem.inputs, _residuals(problem)

        def cut(order: jax.Array) -> tuple[Rows, jax.Array]:
            rows = jnp.pad(order, (0, -samples % batch_size), constant_values=-1).reshape(-1, batch_size)
            return _take(data, rows), (rows >= 0).sum(1, jnp.float32)

        in_order = cut(jnp.arange(samples))

        def step(carry: Any, counted: tuple[Rows, jax.Array]) -> tuple[Any, None]:
            (flipped, moments, total), (batch, count) = carry, counted
            flipped, moments, squares = _update(built, flipped, moments, batch, count, scalars[0])
            return (flipped, moments, total + squares), None

        def epoch(carry: Any) -> Any:
            index, flipped, moments, losses = carry
            batches = in_order
            if shuffle:
                batches = cut(jax.random.permutation(jax.random.fold_in(jax.random.key(seed), index), samples))
            total = jnp.zeros((batch_size, len(problem.A)), jnp.float32)  # One sum an epoch is cheaper than one a step.
            (flipped, moments, total), _ = jax.lax.scan(step, (flipped, moments, total), batches)
            return index + 1, flipped, moments, losses.at[index].set(total.mean(1).sum() / samples)

        def unfinished(carry: Any) -> jax.Array:
            index, *_, losses = carry
            return (index < epochs) & ((index == 0) | jnp.isfinite(losses[index - 1]))

        factors = problem.A, problem.B
        start = 0, _flipped(factors), built.init(factors), jnp.full(epochs, jnp.nan, jnp.float32)
        _, flipped, _, losses = jax.lax.while_loop(unfinished, epoch, start)
        return *_flipped(flipped), losses

    problem = _Problem(*(shape and jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    small = batch_size * max(len(problem.A), problem.B.shape[1]) <= _SMALL_BATCH
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if small else None
    return jax.jit(run, compiler_options=options).lower(problem, np.zeros(2, np.float32), np.uint32(0)).compile()


def _shapes(A: Any, B: Any) -> dict[str, object]:
    return {"in": B.shape[1], "out": len(A), "rank": len(B)}
