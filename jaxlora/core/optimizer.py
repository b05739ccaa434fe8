"""Clipping, AdamW and its schedule, or the user's own optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxlora.arrays import is_key, key_bits
from jaxlora.batch import Array
from jaxlora.config import USUAL_RATE, TrainConfig, warmup_steps
from jaxlora.errors import InputError
from jaxlora.objectives import Objective

_ADAMW_FIELDS = ("learning_rate", "schedule", "warmup", "weight_decay", "betas", "epsilon", "lr_ratio")


@struct.dataclass
class Optimizer:
    """The update rule. The rate and the lengths are arrays, so that changing them compiles nothing."""

    learning_rate: Array  # [] float32
    warmup: Array  # [] int32
    steps: Array  # [] int32
    schedule: str = struct.field(pytree_node=False)
    weight_decay: float = struct.field(pytree_node=False)
    betas: tuple[float, float] = struct.field(pytree_node=False)
    epsilon: float = struct.field(pytree_node=False)
    lr_ratio: float = struct.field(pytree_node=False)
    max_grad_norm: float | None = struct.field(pytree_node=False)
    custom: optax.GradientTransformation | None = struct.field(pytree_node=False)

    def rate(self, step: Array) -> jax.Array:
        """The learning rate after `step` updates. The curves are those of transformers."""
        done = jnp.clip((step - self.warmup) / jnp.maximum(self.steps - self.warmup, 1), 0, 1)
        if self.schedule == "cosine":
            decay = (1 + jnp.cos(jnp.pi * done)) / 2
        else:
            decay = 1 - done if self.schedule == "linear" else jnp.ones_like(done)
        factor = jnp.where(step < self.warmup, step / jnp.maximum(self.warmup, 1), decay)
        return factor.astype(jnp.float32) * self.learning_rate

    def at(self, step: Array) -> optax.GradientTransformation:
        """The transformation for the update that follows `step`. Its state has one shape at every step."""
        clip = optax.identity() if self.max_grad_norm is None else optax.clip_by_global_norm(self.max_grad_norm)
        if self.custom is not None:
            return optax.chain(clip, _with_plain_state(self.custom))
        adamw = optax.adamw(self.rate(step), *self.betas, eps=self.epsilon, weight_decay=self.weight_decay)
        return optax.chain(clip, adamw, optax.stateless(self._speed_up_b))

    def settings(self) -> dict[str, Any]:
        """What sets this rule apart from another, as JSON values. The length of the run is free to change."""
        fixed = {name: getattr(self, name) for name in ("schedule", "weight_decay", "epsilon", "lr_ratio")}
        rate = float(str(np.float32(self.learning_rate)))
        return fixed | {"learning_rate": rate, "betas": list(self.betas), "max_grad_norm": self.max_grad_norm}

    def _speed_up_b(self, updates: Any, _: Any) -> Any:
        return jax.tree.map_with_path(lambda path, x: x * self.lr_ratio if _is_b(path) else x, updates)


def default_rate(objective: Objective | None, custom: Any = None) -> float:
    """The rate of a config that has none. A user's own optimiser ignores it, so there it is always the same."""
    return objective.default_learning_rate if objective is not None and custom is None else USUAL_RATE


def make_optimizer(config: TrainConfig, steps: int, adapter: Any, custom: Any = None) -> Optimizer:
    """The optimiser of a run of `steps` updates. A setting that would have no effect is refused."""
    if custom is not None:
        if not isinstance(custom, optax.GradientTransformation):
            raise InputError(f"optimizer is a {type(custom).__name__}; give an optax transformation, such as sgd(0.1).")
        usual = TrainConfig(learning_rate=USUAL_RATE)
        if unused := [name for name in _ADAMW_FIELDS if getattr(config, name) != getattr(usual, name)]:
            raise InputError(f"{', '.join(unused)} would have no effect with your own optimizer; set that in optax.")
    if config.lr_ratio != 1 and not any(_is_b(path) for path, _ in jax.tree.leaves_with_path(adapter)):
        raise InputError("lr_ratio multiplies the rate of arrays named 'B', and this adapter has none; leave it out.")
    return Optimizer(
        learning_rate=np.array(config.learning_rate, np.float32),
        warmup=np.array(warmup_steps(config, steps), np.int32),
        steps=np.array(steps, np.int32),
        schedule=config.schedule,
        weight_decay=config.weight_decay,
        betas=config.betas,
        epsilon=config.epsilon,
        lr_ratio=config.lr_ratio,
        max_grad_norm=config.max_grad_norm,
        custom=custom,
    )


def _with_plain_state(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """`rule`, with the random keys in its state held as their bits, which can go to the host and into a checkpoint."""
    rule = optax.with_extra_args_support(rule)

    def typed(like: Any, leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key(like) else leaf

    def update(gradients: Any, state: Any, params: Any, **extra: Any) -> Any:
        updates, state = rule.update(gradients, jax.tree.map(typed, rule.init(params), state), params, **extra)
        return updates, jax.tree.map(key_bits, state)

    return optax.GradientTransformationExtraArgs(lambda params: jax.tree.map(key_bits, rule.init(params)), update)


def _is_b(path: Any) -> bool:
    return jax.tree_util.keystr(path[-1:], simple=True) == "B"
