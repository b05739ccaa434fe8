"""The objectives that can be asked for by name."""

from collections.abc import Callable
from typing import Any

from jaxlora.errors import check_choice
from jaxlora.objectives.dpo import DPO
from jaxlora.objectives.reward import Reward
from jaxlora.objectives.sft import SFT

OBJECTIVES: dict[str, Callable[[], Any]] = {"sft": SFT, "dpo": DPO, "reward": Reward}


def resolve(objective: Any) -> Any:
    """`objective` itself if it can be called, or else the one with that name at its default settings."""
    if callable(objective):
        return objective
    check_choice("objective", objective, OBJECTIVES)
    return OBJECTIVES[objective]()
