"""The names under which a pytree's leaves are saved and hashed.

A leaf's name is its path, such as "learner/adapter/weights/score/weight". Saved data depends on these names, so each of
jaxlora's classes spells out its own with `stored_as`. A field can then be renamed while its stored name stays.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type)

_STORED_NAMES: dict[type, dict[str, str]] = {}


def stored_as(**names: str) -> Callable[[Class], Class]:
    """Give the stored name of each field of a pytree class that holds arrays."""

    def register(kind: Class) -> Class:
        _STORED_NAMES[kind] = names
        return kind

    return register


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] = lambda node: False) -> list[tuple[str, Any]]:
    """Each leaf with its stored name, in the order of `jax.tree.leaves`."""

    def walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node or is_leaf(each)):
            if not keys:
                yield "/".join(path), child
                continue
            name = jax.tree_util.keystr(keys, simple=True)
            yield from walk(child, (*path, _STORED_NAMES[type(node)][name] if type(node) in _STORED_NAMES else name))

    return list(walk(tree, ()))
