"""The settings of a value function."""

import dataclasses

from jaxlora.errors import check_choice, check_number


@dataclasses.dataclass(frozen=True)
class ValueConfig:
    """`method` is "dense" (Adam on every weight), "span" (see `jaxlora.value.training`) or "auto" (the faster)."""

    hidden_dim: int
    _: dataclasses.KW_ONLY
    pooling: str = "mean"  # Over tokens, or "adaptive" for a latent of any size.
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
        check_choice("method", self.method, ["auto", "span", "dense"])
        if self.method == "auto":
            # The span trains a row of weights for each buffered sample, dense Adam one for each feature.
            object.__setattr__(self, "method", "span" if self.hidden_dim >= 2 * self.buffer_size else "dense")
