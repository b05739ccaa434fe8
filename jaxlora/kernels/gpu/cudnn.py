"""cuDNN's flash attention, as the two passes of a `FusedKernel`.

This is the only file that uses a private part of JAX. The public `dot_product_attention` cannot be given a log-sum-exp
for its backward pass, computes a gradient for the bias, and checks the default device in place of the target. If a JAX
release changes the private part, the start-up comparison fails and the portable kernel runs.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlora.kernels.gpu.attention import FusedKernel

_UNUSED_ARRAYS = ("q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "page_table_k", "page_table_v")


def refusal(compute_capability: float, head_width: int) -> str | None:
    """Why cuDNN cannot take such heads on such a card."""
    widest = 256 if 9 <= compute_capability < 12 else 128  # 12 is GeForce's Blackwell, which has less shared memory.
    if head_width % 8 or head_width > widest:
        return f"heads must be a multiple of 8 and at most {widest} wide on this card, and these are {head_width}"
    return None


def _call(name: str, q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, causal: bool, **more: Any) -> Any:
    fused = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    function, unused = getattr(fused, f"_dot_product_attention_{name}_impl"), jnp.zeros(0, q.dtype)
    later = {"score_mod": None, "score_mod_args": ()}  # From jax 0.12 on.
    results = function(
        query=q,
        key=k,
        value=v,
        bias=unused if bias is None else bias,
        **dict.fromkeys(_UNUSED_ARRAYS, unused),
        scale=1.0,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(bias is not None, False),  # There is a bias; its gradient is not wanted.
        mask_type=fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK,
        layout=fused.AttentionLayout.BTNH.value,
        sliding_window_length=None,
        **{key: value for key, value in later.items() if key in inspect.signature(function).parameters},
        **more,
    )
    return tuple(results)


def folding_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under vmap, `function` is still one call: the mapped axis joins the first axis of every array."""

    def with_options(*arrays: Any, **options: Any) -> Any:
        call = jax.custom_batching.custom_vmap(lambda *own: function(*own, **options))

        @call.def_vmap
        def fold(count: int, is_mapped: Any, *given: Any) -> Any:
            def joined(mapped: bool, x: jax.Array) -> jax.Array:
                return jax.lax.collapse(x if mapped else jnp.broadcast_to(x, (count, *x.shape)), 0, 2)

            results = call(*jax.tree.map(joined, tuple(is_mapped), given))
            return tuple(x.reshape(count, -1, *x.shape[1:]) for x in results), (True,) * len(results)

        return call(*arrays)

    return functools.wraps(function)(with_options)


@folding_vmap
def _forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, *, causal: bool) -> Any:
    return _call("fwd", q, k, v, bias, causal, is_training=True)


@folding_vmap
def _backward(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, log_total: Any, out: Any, d_out: Any, *, causal: bool
) -> Any:
    return _call("bwd", q, k, v, bias, causal, activation=log_total, fwd_output=out, grad_output=d_out)


KERNEL = FusedKernel(_forward, _backward)
