"""What to minimise: the built-in objectives, and the parts from which they and your own are written."""

from jaxlora.objectives.balance import LoadBalance, logprobs_and_balance
from jaxlora.objectives.base import Loss, Objective
from jaxlora.objectives.classify import Classify
from jaxlora.objectives.distill import Distill
from jaxlora.objectives.dpo import DPO
from jaxlora.objectives.grpo import GRPO
from jaxlora.objectives.heads import ClassObjective, ScoreObjective, head_outputs
from jaxlora.objectives.kto import KTO
from jaxlora.objectives.logprobs import for_each_label, hidden_states, label_logprobs, map_logits, sum_by_sequence
from jaxlora.objectives.named import OBJECTIVES
from jaxlora.objectives.pairs import bradley_terry, pair_loss, pair_sides
from jaxlora.objectives.reward import Reward
from jaxlora.objectives.sft import SFT
from jaxlora.objectives.teacher import Teacher
from jaxlora.objectives.two_heads import compare_logits
from jaxlora.other_names import naming_ours

for _kind in OBJECTIVES.values():
    naming_ours(_kind)

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "SFT",
    "ClassObjective",
    "Classify",
    "Distill",
    "LoadBalance",
    "Loss",
    "Objective",
    "Reward",
    "ScoreObjective",
    "Teacher",
    "bradley_terry",
    "compare_logits",
    "for_each_label",
    "head_outputs",
    "hidden_states",
    "label_logprobs",
    "logprobs_and_balance",
    "map_logits",
    "pair_loss",
    "pair_sides",
    "sum_by_sequence",
]
