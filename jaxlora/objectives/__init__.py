"""What to minimise. Pass one of these, or a function of your own that returns a `Loss`, to `train`."""

from jaxlora.objectives.base import Loss
from jaxlora.objectives.classify import Classify
from jaxlora.objectives.dpo import DPO
from jaxlora.objectives.grpo import GRPO
from jaxlora.objectives.kto import KTO
from jaxlora.objectives.reward import Reward
from jaxlora.objectives.sft import SFT

__all__ = ["DPO", "GRPO", "KTO", "SFT", "Classify", "Loss", "Reward"]
