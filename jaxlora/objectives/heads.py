"""Objectives that train a head on each sequence's last token: giving the adapter its head, and naming the classes."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax

from jaxlora.batch import Batch
from jaxlora.data import Dataset
from jaxlora.data.read.classes import doubtful
from jaxlora.errors import InputError, logger, suggest
from jaxlora.inference.checks import check_inputs, check_scores
from jaxlora.inference.scoring import read_logits
from jaxlora.lora.adapter import Adapter, add_head
from jaxlora.lora.chat_format import ChatFormat, format_of, with_format
from jaxlora.models.classifiers import before_padding
from jaxlora.models.model import Model
from jaxlora.objectives.base import Objective
from jaxlora.objectives.logprobs import bound_states


def head_outputs(model: Model, adapter: Adapter, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """Compute the outputs of an adapter's head at each sequence's last token.

    Args:
        model, adapter, batch, key: What the objective was given. Without a `key` there is no dropout.

    Returns:
        A float32 array [R, S, outputs]. A reward adapter has one output, and a classifier one for each class.

    Example:
        >>> scores = jl.objectives.head_outputs(model, adapter, batch, key)[..., 0]
    """
    if not (isinstance(adapter, Adapter) and adapter.has_head):
        check_scores(adapter)
    return read_logits(*bound_states(model, adapter, batch, key), before_padding(batch, adapter.head_padding))


class ScoreObjective(Objective):
    """An objective on one score for each sequence. An adapter that has no scoring head gains one."""

    def prepare(self, model: Model, adapter: Adapter, seed: int) -> Adapter:
        return add_head(model, adapter, seed=seed) if isinstance(adapter, Adapter) and not adapter.has_head else adapter

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind or getattr(data, "kind", ""), model, adapter, data)
        check_scores(adapter)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassObjective(Objective):
    """An objective on texts with classes. The adapter gains a head with an output for each, and their names."""

    kind: ClassVar[str] = "classes"

    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = tuple(map(str, self.classes)) if isinstance(self.classes, list | tuple | range) else None
        if names is None or len(set(names)) < len(names) or len(names) == 1:
            raise InputError(f"The classes are {self.classes!r:.100}; a classifier needs two or more different ones.")
        object.__setattr__(self, "classes", names)

    def for_data(self, adapter: Any, data: Any) -> Self:
        own, found = getattr(adapter, "classes", ()), getattr(data, "classes", ())
        # Another trainer's classifier records no names.
        is_unnamed = not (format_of(adapter) or ChatFormat()).classes and not set(found) <= set(own)
        if own and is_unnamed and not self.classes:
            raise InputError(
                f"This classifier does not record what its {len(own)} outputs stand for. Label the data 0 to "
                f"{len(own) - 1}, or name them in order with Classify(classes=[...]) (--class)."
            )
        if found and not (self.classes or own):
            _refuse_doubtful(data)
        return dataclasses.replace(self, classes=self.classes or own or found)

    def prepare(self, model: Model, adapter: Adapter, seed: int) -> Adapter:
        """`adapter`, with a new head if it is no classifier, and with the classes' names."""
        if not isinstance(adapter, Adapter) or not self.classes:
            return adapter
        recorded = format_of(adapter) or ChatFormat()
        if not adapter.classes:
            if adapter.has_head:
                logger.info(
                    "The adapter's head has one output, so it gets a new one for %d classes.", len(self.classes)
                )
            adapter = add_head(model, adapter, seed=seed, labels=len(self.classes))
        elif recorded.classes not in ((), self.classes):
            return adapter
        return with_format(adapter, dataclasses.replace(recorded, classes=tuple(self.classes)))

    def check(self, model: Model, adapter: Adapter | None, data: Any) -> None:
        check_inputs(self.kind, model, adapter, data)
        recorded = (format_of(adapter) or ChatFormat()).classes
        if adapter is None or len(adapter.classes) != len(self.classes) or recorded not in ((), self.classes):
            raise InputError(
                f"This needs a classifier of the classes {_listed(self.classes)}, and the adapter has "
                f"{_listed(adapter.classes if adapter else ()) or 'none'}. Train one with the objective classify."
            )
        known = set(self.classes)
        if unknown := [name for name in data.classes if name not in known]:
            raise InputError(
                f"The data has the label {unknown[0]!r}, which is not among the classes {_listed(self.classes)}."
                f"{suggest(unknown[0], self.classes)} Correct it, remove those records, or list every class with "
                "Classify(classes=[...]) (--class)."
            )

    def prepare_data(self, data: Dataset) -> Dataset:
        return data.with_classes(self.classes)


def _refuse_doubtful(data: Dataset) -> None:
    """The order that is advised is the default one, so that a run which began without the list resumes with it."""
    columns = [names for source in data.sources for names in source.made_with.get("class_names", {}).values()]
    if unsure := [name for name in doubtful(data.classes) if not any(name in names for names in columns)]:
        flags = " ".join(f"--class {shlex.quote(name)}" for name in data.classes)
        raise InputError(
            f"The label {unsure[0]!r} may be a class, or may mean that a text has no label. If it means that, remove "
            f"those records. If it is a class, list the classes: Classify(classes=data.classes) ({flags})."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (" and more" if names[12:] else "")
