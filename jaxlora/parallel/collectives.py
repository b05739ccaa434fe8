"""Collectives over any pytree, called from the host or from inside a mapped function.

From the host, each leaf is [ranks, ...] with one slice on each device, as `shard` places it, and so is the result.
With several processes, each passes and receives the slices of its own devices. Inside `jax.pmap` or `jax.shard_map`,
give `axis_name`; the leaves are then one rank's own, with no extra axis.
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
    """Put slice `i` of each [ranks, ...] leaf on device `i`."""
    return jax.device_put(tree, _group(tree, devices).stacked) if jax.tree.leaves(tree) else tree


def all_reduce(
    tree: Any, op: str = "sum", *, method: str = "xla", devices: Devices = None, axis_name: str | None = None
) -> Any:
    """Give every rank the "sum", "mean", "max" or "min" over ranks.

    `method` is "xla" (the compiler's own), "ring" (reduce-scatter then all-gather between neighbours) or "ordered"
    (gather, then combine in rank order).
    """
    check_choice("op", op, axis.OPS)
    check_choice("method", method, axis.METHODS)
    return _call(axis.all_reduce, tree, (op, method), devices, axis_name)


def sync_gradients(
    gradients: Any, *, method: str = "xla", devices: Devices = None, axis_name: str | None = None
) -> Any:
    """Give every rank the mean gradient. For ranks with unequal weights, `all_reduce` the sums and divide once."""
    check_choice("method", method, axis.METHODS)
    return _call(axis.all_reduce, gradients, ("mean", method), devices, axis_name)


def broadcast(tree: Any, root: int = 0, *, devices: Devices = None, axis_name: str | None = None) -> Any:
    """Give every rank the values of rank `root`."""
    if jax.tree.leaves(tree):
        ranks = _group(tree, devices).size if axis_name is None else jax.lax.axis_size(axis_name)
        check_number("root", root, whole=True, least=0, below=ranks)
    return _call(axis.broadcast, tree, (root,), devices, axis_name)


def all_gather(tree: Any, *, devices: Devices = None, axis_name: str | None = None) -> Any:
    """Give every rank the values of all ranks: from the host, [ranks, ...] becomes [ranks, ranks, ...]."""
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
