"""The public core: the pure step, and the `Trainer` that owns its state on the devices."""

from jaxlora.core.state import TrainState, init_state, load_state, save_state, train_step
from jaxlora.core.trainer import Trainer

__all__ = ["TrainState", "Trainer", "init_state", "load_state", "save_state", "train_step"]
