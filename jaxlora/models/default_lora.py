"""The adapter that the commands and `plan` use where the user names no targets."""

import dataclasses

from jaxlora.lora.config import LoraConfig
from jaxlora.models.config import ModelConfig

# The first pattern that matches counts, and these sort before the one that PEFT adds for the fused gate and up.
EXPERT_PATTERNS = r".*\.experts\.gate_up_proj", r".*\.experts\.down_proj"
_USUAL = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def default_lora(config: ModelConfig, lora: LoraConfig = _USUAL) -> LoraConfig:
    """`lora`, which is for all linear layers, with its rank divided among the experts that a token goes through.

    Their scale stays the same. With the whole rank for each of 128 experts, an adapter has a billion parameters.
    """
    if not ((experts := config.experts) and experts.pieces and experts.named_in_peft):
        return lora
    share = max(1, lora.r // experts.chosen)
    ranks = dict(zip(EXPERT_PATTERNS, (2 * share, share), strict=True))
    power = 0.5 if lora.use_rslora else 1
    alphas = {name: lora.lora_alpha * (rank / lora.r) ** power for name, rank in ranks.items()}
    alphas = {name: int(alpha) if alpha.is_integer() else alpha for name, alpha in alphas.items()}
    return dataclasses.replace(lora, rank_pattern=ranks, alpha_pattern=alphas)
