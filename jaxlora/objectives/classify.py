"""Classification: a head with an output for each class, read at each text's last token."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxlora.batch import Batch
from jaxlora.errors import InputError
from jaxlora.lora import Adapter
from jaxlora.models import Model
from jaxlora.objectives.base import Loss
from jaxlora.objectives.heads import ClassObjective, head_outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classify(ClassObjective):
    """Train a classifier. The loss is cross-entropy, as a mean over the texts of a whole update.

    The labels 2 and 2.0 are one class, as are names that differ only in white space or in how an accent is encoded.
    Names that differ only in case or punctuation are refused, and so are scores such as 3.5. An empty label or a
    spreadsheet's error makes a bad record. N/A, NA, NaN, null, "-", "?" and -1 (except beside 1 alone or beside -2) may
    mean that there is no label. The numbers of a `datasets.ClassLabel` are replaced by their names, and a classifier
    from PEFT has the classes "0", "1" and so on.

    With up to 20 classes, the history has `eval_f1/NAME` for each. `evaluate` gives each class's figures under
    `classes`, and for up to 1,000 classes the `confusion` matrix, with a row for each true class.

    Args:
        classes: The names of the classes, in the order of the head's outputs. By default they are the adapter's, or
            for an adapter that is no classifier yet, those of the training data in sorted order. A label that may
            mean that there is none, such as NA or -1, is a class only if it is listed.

    Example:
        >>> reviews = jl.load_data("reviews.csv", tokenizer, objective="classify")
        >>> classifier = jl.train(model, adapter, reviews, objective=jl.objectives.Classify()).adapter
    """

    def __call__(self, model: Model, adapter: Adapter, batch: Batch, key: jax.Array | None) -> Loss:
        if not adapter.classes:
            raise InputError("The adapter is no classifier yet. Give the objective as Classify(classes=data.classes).")
        return self.loss_of(head_outputs(model, adapter, batch, key), batch)

    def loss_of(self, logits: jax.Array, batch: Batch) -> Loss:
        labels = batch.extras["label"].astype(jnp.int32)
        losses, is_real = optax.softmax_cross_entropy_with_integer_labels(logits, labels), batch.sequence_id >= 0
        accuracy = jnp.sum((logits.argmax(-1) == labels) & is_real)
        return Loss(jnp.sum(losses * is_real), jnp.sum(is_real), {"accuracy": accuracy})
