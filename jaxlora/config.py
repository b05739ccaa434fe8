"""The settings of a training run."""

import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

from jaxlora.errors import INT32_MAX, InputError, check_choice, check_number
from jaxlora.other_names import naming_ours
from jaxlora.storage.files import PathLike

USUAL_RATE = 2e-4  # The learning rate of an objective that has no default of its own.

# What may change when a run is resumed. Under `reproducible`, the plan may not, and is checked by itself.
FREE_SETTINGS: tuple[str, ...] = (
    "epochs",
    "steps",
    "max_skipped",
    "out",
    "save_every",
    "keep",
    "progress",
    "tensorboard",
    "devices",
)
FREE_SETTINGS += ("all_reduce", "remat", "row_length", "rows_per_device", "hang_timeout", "raise_on_interrupt")
_TRACKING = ("report_to", "project", "run_name")
FREE_SETTINGS += _TRACKING
# How the best step is chosen, and with that all that `train` does and a `Trainer` leaves to the user's loop.
JUDGING_SETTINGS: tuple[str, ...] = ("eval_every", "patience", "min_delta", "best_metric", "greater_is_better")
JUDGING_SETTINGS += ("eval_max_new_tokens", "eval_temperature", "eval_samples")
LOOP_SETTINGS = (*JUDGING_SETTINGS, "out", "save_every", "tensorboard", "hang_timeout", "max_skipped", *_TRACKING)


@naming_ours
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How to train. A step is one optimiser update over `batch_size` examples; docs/training.md has more detail.

    Args:
        epochs: How many times to go through the data. It is one when `steps` is not given either.
        steps: The number of updates, in place of `epochs`.
        batch_size: The number of examples in an update, on all devices together.
        seed: Sets the order of each epoch, dropout and a new reward head.
        shuffle: Draw a new order for each epoch.
        learning_rate: AdamW's peak rate. None is the objective's default: 2e-5 for DPO and KTO, and 2e-4 for ORPO and
            the rest. A run that resumes then keeps the rate that it has.
        schedule: "constant", or "cosine" or "linear", which decay to 0.
        warmup: How long the rate takes to rise from 0: a number of steps or, below 1, a share of the run.
        weight_decay: AdamW's weight decay.
        betas: AdamW's two decay rates for its moments.
        epsilon: The small number in AdamW's denominator.
        lr_ratio: How many times faster the B matrices learn than everything else, as in LoRA+.
        max_grad_norm: The whole update's gradient is clipped to this norm. None turns clipping off.
        max_skipped: An update that is not finite is skipped. This many in a row fail the run.
        eval_every: The steps between evaluations of `eval_data`. None evaluates after each epoch.
        patience: Stop after this many evaluations without improvement. The result is then the best adapter.
        min_delta: How much an evaluation must beat the best by to count as an improvement.
        best_metric: The figure that chooses the best step, in place of the validation loss: one of `metrics`, one of
            the objective's, or one that a callback logs. The result is then the best adapter.
        greater_is_better: Whether more of `best_metric` is better. By default less is better if its name ends in
            "loss", and more for accuracy, margin, reward, rewards/NAME, exact_match, stop_rate, f1, precision, recall,
            auc, bleu, chrf and rouge. Any other name needs this setting.
        eval_max_new_tokens: The most tokens in an answer for `metrics`. None is twice the longest reference answer.
        eval_temperature: The temperature of those answers. 0 is greedy.
        eval_samples: Answer only this many examples of each validation set, the same ones each time. None answers all.
        out: The folder for the adapter, checkpoints and metrics, from which the run can resume. None writes nothing.
        save_every: The steps between checkpoints. None saves every five minutes.
        keep: How many checkpoints to keep besides the best.
        devices: A number of devices in each process, or a list of devices. None uses all.
        reproducible: Give the same bytes on any number of devices. On a CPU, call
            `jaxlora.parallel.use_deterministic_kernels` before any other use of JAX.
        all_reduce: How devices exchange gradients: "xla" or "ring".
        remat: What the backward pass recomputes to save memory: "none", all but the products ("matmuls"), or "full".
            "offload" is "full", with each layer's input kept in the host's memory.
            "none" acts as "matmuls" where it would keep a copy of the weights: for bf16 ones that compute in float32 on
            a CPU, for quantised or sharded ones, for experts, and for models with several kinds of layer.
            For this and the next two, None chooses a value that fits the device's memory.
        row_length: The usual number of tokens in a row of a micro-batch. A longer example gets a longer row.
        rows_per_device: The number of rows that each device takes at once.
        progress: Show a progress bar.
        report_to: Trackers that get the settings, metrics and samples: "wandb", "mlflow", "trackio" or "tensorboard",
            or a list of them.
        project: Their project or experiment. The default is what their own variables say, or else "jaxlora".
        run_name: The run's name there. The default is that of `out`.
        tensorboard: Report to TensorBoard as well. Its files go in the folder "tensorboard" inside `out`.
        hang_timeout: End the run after this many seconds without a sign of life. None means 30 minutes, or no limit
            for a single process on a CPU.
        raise_on_interrupt: After a Ctrl-C, save and then raise KeyboardInterrupt, so that a loop over runs stops too.

    Example:
        >>> config = jl.TrainConfig(epochs=3, learning_rate=1e-4, schedule="cosine", warmup=0.05, out="runs/a")
    """

    epochs: float | None = None
    steps: int | None = None
    batch_size: int = 8
    seed: int = 0
    shuffle: bool = True

    learning_rate: float | None = None
    schedule: str = "constant"
    warmup: float = 0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    lr_ratio: float = 1.0
    max_grad_norm: float | None = 1.0
    max_skipped: int = 5

    eval_every: int | None = None
    patience: int | None = None
    min_delta: float = 0.0

    out: PathLike | None = None
    save_every: int | None = None
    keep: int = 3

    devices: int | Sequence[Any] | None = None
    reproducible: bool = False
    all_reduce: str = "xla"
    remat: str | None = None
    row_length: int | None = None
    rows_per_device: int | None = None

    progress: bool = True
    tensorboard: bool = False
    hang_timeout: float | None = None
    raise_on_interrupt: bool = False

    best_metric: str | None = None
    greater_is_better: bool | None = None
    eval_max_new_tokens: int | None = None
    eval_temperature: float = 0.0
    eval_samples: int | None = None

    report_to: str | Sequence[str] | None = ()
    project: str | None = None
    run_name: str | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_trackers()
        check_choice("schedule", self.schedule, ["constant", "cosine", "linear"])
        check_choice("all_reduce", self.all_reduce, ["xla", "ring"])
        check_choice("remat", self.remat, [None, "none", "matmuls", "full", "offload"])
        for name in ("shuffle", "reproducible", "progress", "tensorboard", "raise_on_interrupt"):
            check_choice(name, getattr(self, name), [True, False])
        check_choice("greater_is_better", self.greater_is_better, [None, True, False])
        if self.best_metric is not None and not (isinstance(self.best_metric, str) and self.best_metric):
            raise InputError(f"best_metric is {self.best_metric!r}; give a metric's name, such as 'exact_match'.")
        if self.greater_is_better is not None and self.best_metric is None:
            raise InputError("greater_is_better says how to read best_metric; set that too, or leave it out.")
        if self.epochs is not None and self.steps is not None:
            raise InputError("Both epochs and steps are set; give one of them.")
        if self.out is not None and not (isinstance(self.out, str | os.PathLike) and os.fspath(self.out)):
            raise InputError(f"out is {self.out!r}; give the path of a folder.")
        for name, is_on in (("save_every", self.save_every), ("tensorboard", "tensorboard" in self.trackers)):
            if is_on and self.out is None:
                raise InputError(f"{name} needs a folder to write to; set out.")
        if self.reproducible and (self.all_reduce != "xla" or self.rows_per_device not in (None, 1)):
            raise InputError(
                "reproducible adds single rows in a fixed order; leave all_reduce and rows_per_device out."
            )
        # Plain values compare equal to those read back from JSON, whatever types were given.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))

    @property
    def keeps_best(self) -> bool:
        """Whether the run's result is its best adapter, and not its last."""
        return bool(self.patience or self.best_metric)

    @property
    def needs_length(self) -> bool:
        """Whether the learning rate depends on the number of steps in the run."""
        return self.schedule != "constant" or 0 < self.warmup < 1

    @property
    def trackers(self) -> list[str]:
        return list(dict.fromkeys([*(self.report_to or ()), *["tensorboard"] * self.tensorboard]))

    def _check_trackers(self) -> None:
        given = self.report_to if isinstance(self.report_to, list | tuple) else [self.report_to or "none"]
        names = [name for each in given for name in str(each).replace(",", " ").split()]
        for name in names:
            check_choice("report_to", name, ["wandb", "mlflow", "trackio", "tensorboard", "none"])
        object.__setattr__(self, "report_to", [name for name in names if name != "none"])
        for name in ("project", "run_name"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} is {getattr(self, name)!r}; it must be text.")

    def with_default_rate(self, rate: float) -> "TrainConfig":
        """This config, with `rate` if it has no learning rate."""
        return dataclasses.replace(self, learning_rate=rate) if self.learning_rate is None else self

    def for_trainer(self) -> "TrainConfig":
        return dataclasses.replace(self, **{name: getattr(TrainConfig, name) for name in LOOP_SETTINGS})

    def _check_numbers(self) -> None:
        for name in ("batch_size", "max_skipped", "keep"):
            check_number(name, getattr(self, name), whole=True, least=1)
        counts = ("steps", "eval_every", "patience", "save_every", "row_length", "rows_per_device")
        for name in (*counts, "eval_max_new_tokens", "eval_samples"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), whole=True, least=1)
        for name in ("steps", "warmup", "row_length", "rows_per_device"):
            if isinstance(value := _plain(getattr(self, name)), int | float) and value > INT32_MAX:
                raise InputError(f"{name} is {value}; it must be at most {INT32_MAX:,}.")
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, least=0)
        for name in ("weight_decay", "min_delta", "eval_temperature"):
            check_number(name, getattr(self, name), least=0)
        for name in ("epsilon", "lr_ratio"):
            check_number(name, getattr(self, name), above=0)
        for name in ("epochs", "max_grad_norm", "hang_timeout"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), above=0)
        check_number("seed", self.seed, whole=True, least=0, below=2**32)
        check_number("warmup", self.warmup, least=0)
        if self.warmup > 1 and self.warmup % 1:
            raise InputError(f"warmup is {self.warmup}; give a whole number of steps, or a share of the run below 1.")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r}; give two numbers, such as (0.9, 0.999).")
        for beta in self.betas:
            check_number("betas", beta, least=0, below=1)
        if self.devices is not None and not isinstance(self.devices, tuple | list):
            check_number("devices", self.devices, whole=True, least=1)

    def to_dict(self) -> dict[str, Any]:
        """Give the settings in a form that can be saved.

        Returns:
            A dict of JSON values that `TrainConfig(**values)` takes back. Listed devices become their number.

        Example:
            >>> jl.TrainConfig(epochs=3).to_dict()
        """
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values | {
            "betas": list(self.betas),
            "report_to": list(self.report_to or ()),
            "out": None if self.out is None else os.fspath(self.out),
            "devices": len(self.devices) if isinstance(self.devices, tuple) else self.devices,
        }


def checked_config(config: object) -> TrainConfig:
    if config is not None and not isinstance(config, TrainConfig):
        raise InputError(f"config must be a jaxlora.TrainConfig, not a {type(config).__name__}.")
    return config or TrainConfig()


def total_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    steps = config.steps or (config.epochs or 1) * steps_per_epoch
    if steps > INT32_MAX:
        raise InputError(f"epochs is {config.epochs}, which makes more than {INT32_MAX:,} steps. Ask for fewer.")
    return config.steps or _round_up(steps)


def warmup_steps(config: TrainConfig, steps: int) -> int:
    return _round_up(config.warmup * steps) if config.warmup < 1 else int(config.warmup)


def _round_up(value: float) -> int:
    return math.ceil(value * (1 - 1e-12))  # 0.07 * 100 is a little over 7 in floating point.


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
