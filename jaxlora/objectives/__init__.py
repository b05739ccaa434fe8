"""What to minimise. Pass one of these, or a function of your own that returns a `Loss`, to `train`."""

from jaxlora.objectives.base import Loss
from jaxlora.objectives.dpo import DPO
from jaxlora.objectives.reward import Reward
from jaxlora.objectives.sft import SFT

__all__ = ["DPO", "SFT", "Loss", "Reward"]
