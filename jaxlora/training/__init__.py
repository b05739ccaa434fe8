"""Training: the pure step, the host loop around it, checkpoints and reporting."""

from jaxlora.runs.compare import plot_runs
from jaxlora.runs.run import Run
from jaxlora.runs.saved import load_run
from jaxlora.training.config import TrainConfig
from jaxlora.training.evaluation import evaluate
from jaxlora.training.launch import train
from jaxlora.training.planning import plan
from jaxlora.training.state import TrainState, init_state, load_state, save_state, train_step
from jaxlora.training.sweep_trials import Sweep, Trial
from jaxlora.training.sweeps import sweep

__all__ = [
    "Run",
    "Sweep",
    "TrainConfig",
    "TrainState",
    "Trial",
    "evaluate",
    "init_state",
    "load_run",
    "load_state",
    "plan",
    "plot_runs",
    "save_state",
    "sweep",
    "train",
    "train_step",
]
