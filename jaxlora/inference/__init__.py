"""Using a model: generating, scoring and embedding."""

from jaxlora.inference.answers import Answer
from jaxlora.inference.diagnosis import diagnose
from jaxlora.inference.generation import generate, stream
from jaxlora.inference.rollouts import Rollout
from jaxlora.inference.scoring import embed, score
from jaxlora.inference.trajectory import Trajectory
from jaxlora.inference.tuned import load_tuned

__all__ = ["Answer", "Rollout", "Trajectory", "diagnose", "embed", "generate", "load_tuned", "score", "stream"]
