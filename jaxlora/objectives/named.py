"""The objectives that can be asked for by name."""

from collections.abc import Callable
from typing import Any

from jaxlora.errors import check_choice
from jaxlora.objectives.classify import Classify
from jaxlora.objectives.dpo import DPO
from jaxlora.objectives.grpo import GRPO
from jaxlora.objectives.kto import KTO
from jaxlora.objectives.reward import Reward
from jaxlora.objectives.sft import SFT

# Checkpoints and settings.json know an objective by its name here.
OBJECTIVES: dict[str, Callable[[], Any]] = {
    "sft": SFT,
    "dpo": DPO,
    "reward": Reward,
    "kto": KTO,
    "classify": Classify,
    "grpo": GRPO,
}


def resolve(objective: Any) -> Any:
    """`objective` itself if it can be called, or else the one with that name at its default settings."""
    if callable(objective):
        return objective
    check_choice("objective", objective, OBJECTIVES)
    return OBJECTIVES[objective]()


def built_in_name(objective: Any) -> str | None:
    """The name of a built-in objective. A user's subclass of one has none."""
    return next((name for name, kind in OBJECTIVES.items() if type(objective) is kind), None)
