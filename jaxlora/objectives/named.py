"""The objectives that can be asked for by name."""

from collections.abc import Callable, Hashable
from typing import Any

from jaxlora.errors import InputError, check_choice
from jaxlora.objectives.base import CustomObjective, Objective
from jaxlora.objectives.classify import Classify
from jaxlora.objectives.distill import Distill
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
    "distill": Distill,
}
_BY_KIND = {"preference": "dpo", "unpaired": "kto", "classes": "classify", "prompts": "grpo"}


def resolve(objective: Any) -> Any:
    """`objective` itself if it can be called, or else the one with that name at its default settings."""
    if callable(objective):
        return objective
    check_choice("objective", objective, OBJECTIVES)
    return OBJECTIVES[objective]()


def checked_objective(given: Any, data: Any = None, adapter: Any = None) -> Objective:
    """The objective that `given` stands for. None is the one that `data` was read for, or that suits its kind."""
    if given is None:
        names = {each.made_with.get("objective") for each in getattr(data, "sources", ())} - {None}
        given = names.pop() if len(names) == 1 else _BY_KIND.get(getattr(data, "kind", ""), "sft")
        given = "reward" if given == "dpo" and getattr(adapter, "has_head", False) else given
    given = objective = resolve(given)
    if isinstance(objective, type):
        raise InputError(f"objective is the class {objective.__name__}; give an instance: {objective.__name__}().")
    if not isinstance(objective, Hashable):
        raise InputError("The objective must be hashable; make it a function or a frozen dataclass.")
    return objective if isinstance(objective, Objective) else CustomObjective(given)


def built_in_name(objective: Any) -> str | None:
    """The name of a built-in objective. A user's subclass of one has none."""
    return next((name for name, kind in OBJECTIVES.items() if type(objective) is kind), None)
