"""Using a model: generating, scoring and embedding."""

from jaxlora.inference.answers import Answer
from jaxlora.inference.generation import generate, stream
from jaxlora.inference.scoring import embed, score
from jaxlora.inference.tuned import load_tuned

__all__ = ["Answer", "embed", "generate", "load_tuned", "score", "stream"]
