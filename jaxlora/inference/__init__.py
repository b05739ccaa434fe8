"""Using a model: generating, scoring, embedding, and picking the best of several answers."""

from jaxlora.inference.answers import Answer
from jaxlora.inference.generation import generate, stream
from jaxlora.inference.scoring import embed, score
from jaxlora.inference.selection import Best, best_of_n
from jaxlora.inference.tuned import load_tuned

__all__ = ["Answer", "Best", "best_of_n", "embed", "generate", "load_tuned", "score", "stream"]
