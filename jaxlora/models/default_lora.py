"""The adapter that the commands and `plan` use where the user names no target modules."""

from jaxlora.lora.config import LoraConfig
from jaxlora.models.config import ModelConfig
from jaxlora.models.layers import Experts

RANK = 16


def default_lora(config: ModelConfig, r: int = RANK, lora_alpha: float | None = None) -> LoraConfig:
    """Rank `r` on all linear layers, with an alpha of twice that unless it is given.

    A token goes through several experts, so they share the rank, at the same scale. With all of it for each, the
    adapter of a model with 128 experts would have a billion parameters.
    """
    alpha = 2 * r if lora_alpha is None else lora_alpha
    ranks = {}
    for block in config.blocks:
        if isinstance(block.mlp, Experts) and block.mlp.pieces:
            share = max(1, r // block.mlp.chosen)
            # The first pattern that matches counts, and these sort before the one that PEFT adds for the fused matrix.
            ranks = {r".*\.experts\.gate_up_proj": 2 * share, r".*\.experts\.down_proj": share}
    alphas = {name: alpha * rank / r for name, rank in ranks.items()}
    return LoraConfig(r=r, lora_alpha=alpha, target_modules="all-linear", rank_pattern=ranks, alpha_pattern=alphas)
