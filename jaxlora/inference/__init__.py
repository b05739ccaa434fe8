"""Using a model: generating, scoring, embedding, and picking the best of several answers."""

from jaxlora.inference.generation import generate, stream
from jaxlora.inference.scoring import embed, score
from jaxlora.inference.selection import Best, best_of_n

__all__ = ["Best", "best_of_n", "embed", "generate", "score", "stream"]
