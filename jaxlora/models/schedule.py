"""Running a model's layers in a few loops, so that compiling takes no longer for a deeper model.

Consecutive layers of one kind are a run, which is one `scan`. Runs that repeat are a group, which is a `scan` of those.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

Run = tuple[int, int]  # A kind of layer, and how many of them.
Step = Callable[[Any, Any], tuple[Any, None]]


class Group(NamedTuple):
    runs: tuple[Run, ...]
    repeats: int


def groups_of(kinds: Sequence[int]) -> Iterator[Group]:
    """Cut layers into groups. Each time, it takes the repetition that saves the most runs."""
    runs = tuple((kind, len(list(same))) for kind, same in itertools.groupby(kinds))
    while runs:
        candidates = (_repeated(runs, period) for period in range(1, len(runs) + 1))
        best = max(candidates, key=lambda group: len(group.runs) * (group.repeats - 1))
        yield best
        runs = runs[len(best.runs) * best.repeats :]


def _repeated(runs: tuple[Run, ...], period: int) -> Group:
    repeats = 1
    while runs[repeats * period : (repeats + 1) * period] == runs[:period]:
        repeats += 1
    return Group(runs[:period], repeats)


def outer_loops(kinds: Sequence[int]) -> set[int]:
    """The lengths of the loops that lie inside no other."""
    return {repeats if repeats > 1 else count for runs, repeats in groups_of(kinds) for _, count in runs}


def scan_layers(steps: Sequence[Step], carry: Any, inputs: Sequence[Any], kinds: Sequence[int]) -> Any:
    """Fold `steps[kind]` over the layers. `inputs[kind]` is a pytree with a first axis for the layers of that kind."""
    done = [0] * len(steps)
    for runs, repeats in groups_of(kinds):
        counts = [sum(count for own, count in runs if own == kind) for kind in range(len(steps))]
        own = {kind: _part(inputs[kind], done[kind], count * repeats) for kind, count in enumerate(counts) if count}
        done = [before + count * repeats for before, count in zip(done, counts, strict=True)]
        carry = _scan_group(steps, carry, own, Group(runs, repeats))
    return carry


def _scan_group(steps: Sequence[Step], carry: Any, inputs: dict[int, Any], group: Group) -> Any:
    def once(carry: Any, own: dict[int, Any]) -> tuple[Any, None]:
        done = dict.fromkeys(own, 0)
        for kind, count in group.runs:
            carry = jax.lax.scan(steps[kind], carry, _part(own[kind], done[kind], count))[0]
            done[kind] += count
        return carry, None

    if group.repeats == 1:
        return once(carry, inputs)[0]
    return jax.lax.scan(once, carry, jax.tree.map(lambda x: x.reshape(group.repeats, -1, *x.shape[1:]), inputs))[0]


def _part(tree: Any, start: int, count: int) -> Any:
    return jax.tree.map(lambda x: x if len(x) == count else x[start : start + count], tree)
