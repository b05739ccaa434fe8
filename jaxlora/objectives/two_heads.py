"""A student's logits beside its teacher's, a chunk of labels at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.batch import Batch
from jaxlora.errors import InputError
from jaxlora.kernels import Kernels
from jaxlora.kernels.attention import capped
from jaxlora.kernels.scopes import stage
from jaxlora.kernels.weights import Compact
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.lora.apply import Module, project
from jaxlora.models.decoder import Bound, check_predicts_tokens
from jaxlora.models.model import Model
from jaxlora.objectives.logprobs import LabelChunks, bound_states, whole_head
from jaxlora.objectives.teacher import Teacher

Compared = tuple[jax.Array, dict[str, jax.Array]]  # Each label's loss, and other figures by name.

_MOST_LABELS = 256  # In a chunk. Several arrays [labels, vocabulary] are alive at once.


def compare_logits(
    function: Callable[[jax.Array, jax.Array], Compared],
    model: Model,
    adapter: Adapter | None,
    batch: Batch,
    key: jax.Array | None,
    *,
    teacher: Teacher,
) -> Compared:
    """Apply a loss to the student's and the teacher's logits of each label, a chunk of labels at a time.

    If one of the two pads its vocabulary with more unused rows than the other, those are left out.

    Args:
        function: It takes the student's and the teacher's float32 logits [N, vocabulary]. It returns each label's loss
            [N], and a dict of other figures [N], through which no gradient passes.
        model, adapter, batch, key: What the objective was given.
        teacher: The objective's own field `teacher`.

    Returns:
        The losses and the dict, as arrays [R, L] that are 0 where a label has no weight.

    Example:
        >>> def distance(student, teacher):
        ...     return abs(jax.nn.softmax(student) - jax.nn.softmax(teacher)).sum(-1) / 2, {}
        >>> @dataclasses.dataclass(frozen=True)
        ... class TotalVariation(jl.objectives.Objective):
        ...     teacher: jl.objectives.Teacher
        ...
        ...     def __call__(self, model, adapter, batch, key):
        ...         losses, _ = jl.objectives.compare_logits(distance, model, adapter, batch, key, teacher=self.teacher)
        ...         return jl.objectives.Loss((losses * batch.label_weight).sum(), batch.label_weight.sum())
    """
    check_predicts_tokens(adapter)
    if not (isinstance(teacher, Teacher) and teacher.is_loaded):
        raise InputError("compare_logits needs the objective's field `teacher`, and train, evaluate or a Trainer.")
    other = teacher.model or model
    size = min(vocabulary_of(model, adapter), vocabulary_of(other, teacher.adapter))
    # The student can draw one of its unused rows, which the teacher may lack.
    read = dataclasses.replace(batch, tokens=jnp.minimum(batch.tokens, vocabulary_of(other, teacher.adapter) - 1))
    with jax.named_scope("teacher"):
        theirs = bound_states(other, teacher.adapter, read, None)
    return _compare(
        function, size, batch, key, adapter, model, *bound_states(model, adapter, batch, key), other, *theirs
    )


@stage("head")
def _compare(
    function: Callable[[jax.Array, jax.Array], Compared],
    size: int,
    batch: Batch,
    key: jax.Array | None,
    adapter: Adapter | None,
    model: Model,
    bound: Bound,
    states: jax.Array,
    other: Model,
    other_bound: Bound,
    other_states: jax.Array,
) -> Compared:
    chunks = LabelChunks(batch, min(model.kernels.head_tile[0], _MOST_LABELS))
    dropout = adapter.config.lora_dropout if adapter else 0.0
    own, theirs = (functools.partial(_logits, x.kernels, x.config.logit_softcap, size) for x in (model, other))

    def run(x: jax.Array, n: jax.Array, y: jax.Array, head: Module, other_head: Module, key: Any) -> Compared:
        own_key = None if key is None else jax.random.fold_in(key, ~n)  # The layers use the numbers from 0 up.
        losses, figures = function(own(head, x, dropout, own_key), jax.lax.stop_gradient(theirs(other_head, y)))
        if any(each.shape != x.shape[:1] for each in jax.tree.leaves((losses, figures))):
            raise InputError("The function for compare_logits must give a number for each label, and a dict of such.")
        return losses, jax.lax.stop_gradient(figures)

    inputs = chunks.inputs(model, states), chunks.inputs(other, other_states), chunks.needed
    heads = whole_head(model, bound), whole_head(other, other_bound)
    if model.config.head in bound:  # The backward pass computes each chunk's logits again, for the head's gradient.
        found = _each(run, *inputs, (*heads, key))
    else:
        found = _with_frozen_head(run, *inputs, (*heads, None))
    return jax.tree.map(chunks.in_rows, found)


def _logits(
    kernels: Kernels, softcap: float | None, size: int, head: Module, x: jax.Array, dropout: float = 0, key: Any = None
) -> jax.Array:
    if head.keys() == {"weight"} and isinstance(head["weight"], Compact):  # It is never expanded whole.
        logits = kernels.logits(head["weight"], x)
    else:
        logits = project(kernels, head, x, dropout=dropout, key=key, out_dtype=jnp.float32)
    return capped(logits[:, :size], softcap)


def _each(run: Callable[..., Any], x: jax.Array, y: jax.Array, needed: jax.Array, shared: tuple[Any, ...]) -> Any:
    """`run` on the first `needed` chunks of the student's inputs `x` and the teacher's `y`, and zeros for the rest."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(item: tuple[jax.Array, ...]) -> Any:
        shapes = jax.eval_shape(run, *item, *shared)
        return jax.lax.cond(item[1] < needed, lambda: run(*item, *shared), lambda: jax.tree.map(jnp.zeros_like, shapes))

    return jax.lax.map(chunk, (x, jnp.arange(len(x)), y))


def _with_slopes(run: Callable[..., Compared], *arguments: Any) -> tuple[Compared, jax.Array]:
    """A label's loss depends on its own state alone, so its gradient can be taken while the logits are at hand."""

    def both(x: jax.Array, *others: Any) -> tuple[Compared, jax.Array]:
        losses, backward, figures = jax.vjp(lambda x: run(x, *others), x, has_aux=True)
        return (losses, figures), backward(jnp.ones_like(losses))[0]

    return _each(both, *arguments)


def _scaled_slopes(_: Any, slopes: jax.Array, cotangents: Compared) -> tuple[Any, ...]:
    return (slopes * cotangents[0][..., None]).astype(slopes.dtype), None, None, None


_with_frozen_head = jax.custom_vjp(_each, nondiff_argnums=(0,))
_with_frozen_head.defvjp(_with_slopes, _scaled_slopes)
