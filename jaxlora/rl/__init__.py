"""Learning from rewards. The built-in rewards are plain functions with TRL's signature."""

from jaxlora.rl.groups import advantages
from jaxlora.rl.matching import exact_match, last_number, math

__all__ = ["advantages", "exact_match", "last_number", "math"]
