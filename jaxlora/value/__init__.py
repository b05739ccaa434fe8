"""Value functions that learn a ranking from ratings as they arrive, and the pure functions beneath them."""

from jaxlora.value.config import ValueConfig
from jaxlora.value.network import ValueState, init_state
from jaxlora.value.online import LatentValueFunction, OnlineValueFunction
from jaxlora.value.steering import ascend, gradient, member_scores, score
from jaxlora.value.training import update

__all__ = [
    "LatentValueFunction",
    "OnlineValueFunction",
    "ValueConfig",
    "ValueState",
    "ascend",
    "gradient",
    "init_state",
    "member_scores",
    "score",
    "update",
]
