"""Attention in which every slot of a row sees every other, as the patches of a tile do."""

import functools

import jax
import jax.numpy as jnp

from jaxlora.kernels.attention import product

_SCORES = 2**18  # So many at a time stay in the cache. For all heads at once, a tile of 1024 takes four times as long.


def attend_to_all(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Scaled queries, keys and values [R, T, heads, d], one head and one run of queries at a time."""
    rows, length, heads, width = q.shape
    runs = -(-(length**2) // _SCORES)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run(q: jax.Array, k: jax.Array, values: jax.Array) -> jax.Array:
        scores = product("kd,qd->kq", k, q)
        sums = product("dk,kq->dq", values, jnp.exp(scores - jax.lax.stop_gradient(scores.max(0))))
        return (sums[:-1] / sums[-1]).T.astype(q.dtype)

    def head(own: tuple[jax.Array, ...]) -> jax.Array:
        # A row of ones makes the product add up the weights too, which saves a pass over them.
        values = jnp.pad(own[2].T, ((0, 1), (0, 0)), constant_values=1)
        queries = jnp.pad(own[0], ((0, -length % runs), (0, 0))).reshape(runs, -1, width)
        return jax.lax.map(lambda q: run(q, own[1], values), queries).reshape(-1, width)[:length]

    out = jax.lax.map(head, tuple(x.swapaxes(1, 2).reshape(-1, length, width) for x in (q, k, v)))
    return out.reshape(rows, heads, length, width).swapaxes(1, 2)
