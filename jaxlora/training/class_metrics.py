"""Measuring a classifier: its figures for each class, its confusion matrix, and the user's own metrics."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.batch import Batch
from jaxlora.core.loss_scale import check_forward
from jaxlora.core.policy import Policy
from jaxlora.data import Update
from jaxlora.errors import InputError
from jaxlora.objectives import Classify, Loss, Objective, head_outputs
from jaxlora.training.task_metrics import TaskMetrics

FIGURES = ("precision", "recall", "f1")
_IN_HISTORY, _IN_MATRIX = 20, 1000  # The most classes that each get a column, and a row of the confusion matrix.


def _outputs(objective: Objective, model: Any, adapter: Any, batch: Batch) -> tuple[Any, ...]:
    logits, is_busy = head_outputs(model, adapter, batch), (batch.row >= 0).any()
    loss = objective.loss_of(logits, batch) if type(objective) is Classify else None
    loss = jax.tree.map(lambda leaf: jnp.where(is_busy, leaf, 0).astype(jnp.float32), loss)
    return loss, jnp.where(is_busy, batch.sequence_id, -1), batch.extras["label"], logits


@dataclasses.dataclass(frozen=True)
class ClassMetrics(TaskMetrics):
    """It notes each text's class while the loss is measured, so the data is read once."""

    arguments: ClassVar = ("predictions", "references", "probabilities")
    _seen: dict[int, tuple[int, int, Any]] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def check(self, model: Any, adapter: Any) -> None:
        if (self.max_new_tokens, self.temperature, self.samples) != (None, 0, None):
            raise InputError("A classifier generates no answers, so leave out the settings for those.")
        self.check_arguments()

    @property
    def sizes(self) -> None:
        return None

    def losses(self, policy: Policy, update: Update, objective: Objective, table: np.ndarray | None) -> list[Loss]:
        found = policy.placed.results(_outputs, objective, policy.placed_adapter, update.batches)
        needs_logits = any("probabilities" in self._taken(name) for name in self.functions)
        for _, numbers, labels, logits in found:
            real = numbers >= 0
            for number, label, own in zip(numbers[real].tolist(), labels[real], logits[real], strict=True):
                self._seen[number] = int(label), int(own.argmax()), own if needs_logits else None
        if type(objective) is not Classify:
            return policy.losses(update, objective, table)
        check_forward(policy.model, [each[0].total for each in found], "The evaluation's loss")
        return [each[0] for each in found]

    def figures(self, classes: tuple[str, ...]) -> dict[str, Any]:
        """Means over the classes, each class's own figures, the confusion matrix, and the user's metrics."""
        true, predicted, logits = zip(*(self._seen[number] for number in range(len(self.data))), strict=True)
        arguments: dict[str, list[Any]] = {"predictions": [classes[n] for n in predicted]}
        arguments["references"] = [classes[n] for n in true]
        if logits[0] is not None:
            odds = np.exp(np.array(logits, np.float64) - np.max(logits, -1, keepdims=True))
            shares = (odds / odds.sum(-1, keepdims=True)).tolist()
            arguments["probabilities"] = [dict(zip(classes, each, strict=True)) for each in shares]
        return class_figures(np.array(true), np.array(predicted), classes) | self.scored(arguments)


def class_figures(true: np.ndarray, predicted: np.ndarray, classes: tuple[str, ...]) -> dict[str, Any]:
    """As in scikit-learn, a mean is over the classes that occur on either side, and a share of nothing is 0."""
    support, chosen, right = (
        np.bincount(x, minlength=len(classes)) for x in (true, predicted, true[true == predicted])
    )
    totals = chosen, support, (chosen + support) / 2
    each = {name: right / np.maximum(total, 0.5) for name, total in zip(FIGURES, totals, strict=True)}
    found: dict[str, Any] = {name: float(x[support + chosen > 0].mean()) for name, x in each.items()}
    found["classes"] = {
        name: {figure: float(x[n]) for figure, x in each.items()} | {"support": int(support[n])}
        for n, name in enumerate(classes)
    }
    if (count := len(classes)) <= _IN_MATRIX:
        found["confusion"] = np.bincount(true * count + predicted, minlength=count**2).reshape(count, count).tolist()
    return found


def for_history(found: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among an evaluation's results, with the F1 of each class if there are few."""
    classes = found.get("classes", {}) if "confusion" in found else {}
    numbers = {name: value for name, value in found.items() if not isinstance(value, dict | list)}
    return numbers | {f"f1/{name}": own["f1"] for name, own in classes.items() if len(classes) <= _IN_HISTORY}
