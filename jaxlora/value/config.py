"""The settings of a value function."""

import dataclasses

from jaxlora.errors import InputError, check_choice, check_number

MOST_FITTED = 1000  # Newton's method takes time cubic in the number of samples.


@dataclasses.dataclass(frozen=True)
class ValueConfig:
    """The settings of a value function.

    With "newton", each member is the best fit under a Gaussian prior, with the ratings weighted at random. A network is
    a SiLU MLP with the widths `hidden_dim`, min(256, `hidden_dim` / 4), 64 and 1, and each has its own start and its
    own pairs. The overall scale and offset of the features matter only to "dense".

    Args:
        hidden_dim: The width of a sample once it is pooled to one vector.
        pooling: "mean" averages a sample over its tokens. "adaptive" flattens a latent of any size and averages it in
            `hidden_dim` windows.
        members: The number of models in the ensemble.
        buffer_size: How many of the latest ratings are kept. Half as many preferences are kept beside them.
        steps: The number of Adam steps for each rating. It and the next two are for the networks alone.
        pairs_per_step: How many pairs each member learns from in each step.
        learning_rate: Adam's learning rate.
        min_samples: How many samples the buffer must hold before `is_ready()` is true.
        method: "newton" fits a linear taste with a best point to every pair (see `jaxlora.value.newton`). The other two
            train networks: "dense" runs Adam on every weight, and "span" trains the first layer in the span of the
            buffered samples (see `jaxlora.value.training`). "auto" is "newton", unless one of Adam's settings is
            changed or `buffer_size` is over 1,000. Then it is the faster of the other two, which is "span" if
            `hidden_dim` is at least twice `buffer_size`.

    Example:
        >>> config = jl.value.ValueConfig(512, members=5)
    """

    hidden_dim: int
    _: dataclasses.KW_ONLY
    pooling: str = "mean"
    members: int = 3
    buffer_size: int = 100
    steps: int = 20
    pairs_per_step: int = 16
    learning_rate: float = 2e-3
    min_samples: int = 10
    method: str = "auto"

    def __post_init__(self) -> None:
        least = {"hidden_dim": 1, "members": 1, "buffer_size": 2, "steps": 1, "pairs_per_step": 1, "min_samples": 0}
        for name, bound in least.items():
            check_number(name, getattr(self, name), whole=True, least=bound)
            object.__setattr__(self, name, int(getattr(self, name)))  # NumPy's numbers cannot be saved as JSON.
        check_number("learning_rate", self.learning_rate, above=0)
        object.__setattr__(self, "learning_rate", float(self.learning_rate))
        check_choice("pooling", self.pooling, ["mean", "adaptive"])
        check_choice("method", self.method, ["auto", "newton", "span", "dense"])
        adam = ("steps", "pairs_per_step", "learning_rate")
        changed = [name for name in adam if getattr(self, name) != getattr(ValueConfig, name)]
        if self.method == "newton" and changed:
            raise InputError(f"The method 'newton' has no {changed[0]}. Leave it out, or choose 'span' or 'dense'.")
        if self.method == "auto" and not changed and self.buffer_size <= MOST_FITTED:
            object.__setattr__(self, "method", "newton")
        elif self.method == "auto":
            # The span trains a row of weights for each buffered sample, dense Adam one for each feature.
            object.__setattr__(self, "method", "span" if self.hidden_dim >= 2 * self.buffer_size else "dense")
