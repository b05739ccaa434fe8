"""Running a user's own model with an adapter, inside their own loss."""

from typing import Any

import jax

from jaxlora.errors import InputError
from jaxlora.lora.adapter import Adapter, as_base
from jaxlora.lora.apply import bind, merge
from jaxlora.lora.sites import Base


def with_adapter(model: Any, adapter: Adapter, *, key: jax.Array | None = None) -> Any:
    """Give a copy of your own model that computes with an adapter. It is pure, so call it inside your loss.

    A plain `nnx.Linear` keeps the factors apart from its kernel, so no full-size gradient is formed. Other matrices are
    merged inside the step, in their own dtype, and cannot have `lora_dropout`. A layer that the module holds under two
    names gets two independent adapters.

    - The kernel of a linear or attention layer is adapted as [inputs, outputs], with several input axes or several
      output axes flattened into one. "all-linear" includes it.
    - A stack of linear layers, from `vmap` or `scan`, is one matrix a layer, with paths such as `0.blocks.fc` and
      `1.blocks.fc`. "all-linear" includes it.
    - A convolution's kernel is adapted as [window x inputs, outputs]. "all-linear" leaves it out, except for a 1-D
      Linen convolution, whose kernel cannot be told from attention's.
    - An array named `embedding` is adapted as an embedding. "all-linear" leaves it out.
    - Any other matrix, or stack of matrices, is adapted as [inputs, outputs]. "all-linear" includes it only if the
      model has no kernels.
    - Anything else can be trained whole, through `modules_to_save`.

    Args:
        model: Your NNX module or pytree of parameters. For a model from `load_model`, use `forward` instead.
        adapter: An adapter for `model`. It may be traced, as it is under jit and grad.
        key: A JAX random key. It turns on `lora_dropout`, and reseeds the module's own random streams, which would
            otherwise repeat at every step.

    Example:
        >>> logits = jl.with_adapter(classifier, adapter, key=key)(batch["x"])
    """
    from jaxlora.lora.nnx_layers import swap_layers  # NNX is slow to import.

    if isinstance(model, Base):
        raise InputError("with_adapter is for your own models. With one from load_model, pass adapter= to forward.")
    model = jax.lax.stop_gradient(model)
    merged, base = merge(model, adapter), as_base(model)
    factored = {name: base.module(name) | bound for name, bound in bind(base, adapter).items() if "A" in bound}
    return swap_layers(merged, factored, adapter.config.lora_dropout, key)
