"""What cuDNN's flash attention computes, written plainly, so that everything around it can run on a CPU."""

import jax
import jax.numpy as jnp

from jaxlora.kernels.gpu.attention import FusedKernel
from jaxlora.kernels.gpu.cudnn import folding_vmap


def wide(x, heads):
    return jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2)


def scores(q, k, bias, causal):
    assert q.ndim == 4 and q.shape[1] % 128 == 0 and (bias is None or bias.shape == (len(q), 1, q.shape[1], k.shape[1]))
    found = jnp.einsum("nqhd,nkhd->nhqk", q.astype(jnp.float32), wide(k, q.shape[2])) + (0 if bias is None else bias)
    return jnp.where(jnp.tri(q.shape[1], dtype=bool), found, -jnp.inf) if causal else found


@folding_vmap
def forward(q, k, v, bias, *, causal):
    found = scores(q, k, bias, causal)
    out = jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(found), wide(v, q.shape[2]))
    return out.astype(q.dtype), jax.nn.logsumexp(found, -1)


@folding_vmap
def backward(q, k, v, bias, log_total, out, d_out, *, causal):
    heads = q.shape[2]
    weights, d_out = jnp.exp(scores(q, k, bias, causal) - log_total[..., None]), wide(d_out, heads)
    mean = jnp.einsum("nqhd,nqhd->nhq", d_out, wide(out, heads))[..., None]
    d_scores = weights * (jnp.einsum("nqhd,nkhd->nhqk", d_out, wide(v, heads)) - mean)
    dk, dv = (
        jnp.einsum("nhqk,nqhd->nkhd", *pair).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
        for pair in ((d_scores, wide(q, heads)), (weights, d_out))
    )
    return tuple(x.astype(q.dtype) for x in (jnp.einsum("nhqk,nkhd->nqhd", d_scores, wide(k, heads)), dk, dv))


KERNEL = FusedKernel(forward, backward)
