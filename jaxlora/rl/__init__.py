"""Learning from rewards. The built-in rewards are plain functions with TRL's signature."""

from jaxlora.rl.matching import exact_match, last_number, math

__all__ = ["exact_match", "last_number", "math"]
