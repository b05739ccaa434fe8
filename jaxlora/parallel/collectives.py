"""Collectives over any pytree, called from the host or from inside a mapped function.

With several processes, each passes and receives the slices of its own devices.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.parallel import axis
from jaxlora.parallel.group import Devices, Group


def shard(tree: Any, *, devices: Devices = None) -> Any:
    """Put slice `i` of each [ranks, ...] leaf on device `i`, ready for `all_reduce` and the other collectives.

    Args:
        tree: A pytree of arrays whose first axis has one slice for each device.
        devices: A number of devices or a list of them. The default is as many as the arrays have slices.

    Example:
        >>> values = jl.parallel.shard({"w": np.arange(1.0, 9.0)})  # One number on each of 8 devices.
    """
    return jax.device_put(tree, _group(tree, devices).stacked) if jax.tree.leaves(tree) else tree


def all_reduce(
    tree: Any, op: str = "sum", *, method: str = "xla", devices: Devices = None, axis_name: str | None = None
) -> Any:
    """Combine the values of all ranks, and give every rank the result in the shapes of `tree`. A rank is one device.

    Args:
        tree: A pytree of arrays. From the host, each is [ranks, ...] with a slice for each device, as `shard` places
            it. With `axis_name`, each is one rank's own, with no extra axis.
        op: Take the "sum", "mean", "max" or "min" over ranks.
        method: "xla" (the compiler's own), "ring" (reduce-scatter then all-gather between neighbours) or "ordered"
            (gather, then combine in rank order).
        devices: A number of devices or a list of them. The default is as many as the arrays have slices.
        axis_name: Inside `jax.pmap` or `jax.shard_map`, the name of the mapped axis.

    Example:
        >>> jl.parallel.all_reduce(jl.parallel.shard(np.arange(1.0, 9.0)), "sum")  # 36 on each of 8 devices.
    """
    check_choice("op", op, axis.OPS)
    check_choice("method", method, axis.METHODS)
    return _call(axis.all_reduce, tree, (op, method), devices, axis_name)


def sync_gradients(
    gradients: Any, *, method: str = "xla", devices: Devices = None, axis_name: str | None = None
) -> Any:
    """Give every rank the mean gradient. For ranks with unequal weights, `all_reduce` the sums and divide once.

    Args:
        gradients: A pytree of arrays, like the `tree` of `all_reduce`.
        method, devices, axis_name: As for `all_reduce`.

    Example:
        >>> mean = jl.parallel.sync_gradients(jl.parallel.shard(gradients))
    """
    check_choice("method", method, axis.METHODS)
    return _call(axis.all_reduce, gradients, ("mean", method), devices, axis_name)


def broadcast(tree: Any, root: int = 0, *, devices: Devices = None, axis_name: str | None = None) -> Any:
    """Give every rank the values of rank `root`, in the shapes of `tree`.

    Args:
        tree, devices, axis_name: As for `all_reduce`.
        root: The rank to copy from, counted from 0.

    Example:
        >>> jl.parallel.broadcast(jl.parallel.shard(np.arange(1.0, 9.0)), root=2)  # 3 on each of 8 devices.
    """
    if jax.tree.leaves(tree):
        ranks = _group(tree, devices).size if axis_name is None else jax.lax.axis_size(axis_name)
        check_number("root", root, whole=True, least=0, below=ranks)
    return _call(axis.broadcast, tree, (root,), devices, axis_name)


def all_gather(tree: Any, *, devices: Devices = None, axis_name: str | None = None) -> Any:
    """Give every rank the values of all ranks. From the host, each [ranks, ...] becomes [ranks, ranks, ...].

    Args:
        tree, devices, axis_name: As for `all_reduce`.

    Example:
        >>> jl.parallel.all_gather(jl.parallel.shard(np.arange(8.0)))  # Its shape is [8, 8].
    """
    return _call(axis.all_gather, tree, (), devices, axis_name)


def _call(
    collective: Callable[..., Any], tree: Any, options: tuple[Any, ...], devices: Devices, axis_name: str | None
) -> Any:
    if axis_name is not None:
        return collective(tree, *options, axis_name)
    if not jax.tree.leaves(tree):
        return tree
    group = _group(tree, devices)
    strays = [
        _name(path)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not (isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(group.stacked, leaf.ndim))
    ]
    if strays:
        warnings.warn(
            f"Moving {', '.join(strays[:3])}{' and more' if len(strays) > 3 else ''} from the host or another device. "
            "Place arrays once with jaxlora.parallel.shard to avoid the copy.",
            stacklevel=3,
        )
        tree = jax.device_put(tree, group.stacked)
    return group.run(collective, tree, *options, static=tuple(range(1, len(options) + 1)))


def _group(tree: Any, devices: Devices) -> Group:
    """The devices named, or else as many as the first leaf has slices."""
    leaves = jax.tree.leaves_with_path(tree)
    for path, leaf in leaves:
        if isinstance(leaf, jax.core.Tracer):
            raise InputError("Inside a traced function, give the collective the axis_name of the mapped axis.")
        if not np.ndim(leaf):
            raise InputError(f"{_name(path)} is a scalar; give arrays whose first axis has one slice for each device.")
    group = Group.of(len(leaves[0][1]) if devices is None else devices)
    for path, leaf in leaves:
        if len(leaf) != len(group.local):
            raise InputError(
                f"{_name(path)} has shape {list(np.shape(leaf))}; its first axis must be {len(group.local)}, "
                "one slice for each device."
            )
    return group


def _name(path: Any) -> str:
    return f"tree{jax.tree_util.keystr(path)}"
