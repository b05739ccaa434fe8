"""`plan`: whether a run fits a device, found by compiling its step from shapes alone."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlora.data import load_data
from jaxlora.data.text.tasks import KINDS
from jaxlora.device_memory import bytes_of, pinned_advice, spelt_size
from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number
from jaxlora.kernels.gpu.cards import compiling_offline, described_devices
from jaxlora.lora.adapter import outline_adapter
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.config import checked_config as checked_lora
from jaxlora.lora.sites import adaptable_sites
from jaxlora.models.default_lora import default_lora
from jaxlora.models.loading import outline_model
from jaxlora.models.model import Model
from jaxlora.objectives import GRPO, Classify, Reward
from jaxlora.objectives.base import Objective
from jaxlora.parallel.group import Group, OutlineGroup
from jaxlora.storage.files import PathLike
from jaxlora.training import memory
from jaxlora.training.config import TrainConfig, checked_config
from jaxlora.training.occupancy import larger_batch_advice, occupancy, useful_slots
from jaxlora.training.task import Task, checked, checked_objective, devices_for, make_loader, with_metrics
from jaxlora.training.task_metrics import Metrics
from jaxlora.training.tokens import config_with_rows

_LONGEST, _MOST_DEVICES, _MOST_MADE_UP = 2**20, 1024, 4096


@dataclasses.dataclass(frozen=True, repr=False)
class RunPlan(Summarised):
    """What `train` would do, and whether it fits. Sizes are in bytes on one device."""

    fits: bool
    device_bytes: int  # The weights, the optimiser's state, and the working memory of a step or of generating.
    available_bytes: int | None
    weight_bytes: int
    device: str
    devices: int
    sharded: bool
    dtype: str
    remat: str
    attention: str
    rows_per_device: int
    row_lengths: list[int]  # One program is compiled for each.
    filled: float  # The share of slots that hold a token.
    advice: str | None  # What to change, if it does not fit or leaves the devices mostly empty.
    hlo: str | None  # The compiled micro-batch step, unless the compiler itself ran out of memory.
    host_bytes: int = 0  # With remat="offload", what the host keeps for each device.

    def to_dict(self) -> dict[str, Any]:
        """All but `hlo`, as JSON values."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "hlo"}

    def _summary(self) -> Mapping[str, object]:
        available = "" if self.available_bytes is None else f" of {spelt_size(self.available_bytes)}"
        return {
            "fits": "yes" if self.fits else "no",
            "devices": f"{self.devices} x {self.device}" + (", with the base sharded" if self.sharded else ""),
            "memory": f"{spelt_size(self.device_bytes)}{available} on each device",
            **({"host memory": f"{spelt_size(self.host_bytes)} for each device"} if self.host_bytes else {}),
            "weights": f"{spelt_size(self.weight_bytes)}, computing in {self.dtype}",
            "remat": self.remat,
            "attention": self.attention,
            "rows": f"{self.rows_per_device} at a time, of {' or '.join(map(str, self.row_lengths))} slots",
            "filled": f"{self.filled:.0%} of slots hold a token",
            **({"advice": self.advice} if self.advice else {}),
        }

    def text(self) -> str:
        """A line for each finding."""
        return "\n".join(f"{name}: {value}" for name, value in self._summary().items())


def plan(
    model: PathLike,
    data: Any = None,
    config: TrainConfig | None = None,
    *,
    length: int | None = None,
    gpu: PathLike | None = None,
    lora: LoraConfig | None = None,
    objective: Any = "sft",
    metrics: Metrics = (),
    eval_data: Any = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    shard: bool = False,
    deterministic: bool = True,
) -> RunPlan:
    """Say whether a run fits, by compiling the step that `train` would run. No weights are read, and no GPU is needed.

    Args:
        model: A Hub id or a folder. Only its config.json is read.
        data: From `load_data`. Give this or `length`.
        config: As for `train`. With `gpu`, its `devices` is the number of such cards, by default 1.
        length: Plan for sequences of this many tokens, which share nothing and are labelled throughout. For GRPO
            they are the prompts.
        gpu: "t4", "l4", "rtx4090", "a100", "h100", "b200", or a file with XLA's description of a card. By default,
            this machine's devices.
        lora: The adapter. By default that of `jaxlora train`: rank 16 on all linear layers, which experts share.
        objective, metrics: As for `train`.
        eval_data: The validation data whose prompts `metrics` answer. By default, `data` stands in for it.
        dtype, quantize, revision, shard, deterministic: As for `load_model`.

    Returns:
        A record with `fits`, `device_bytes`, `remat`, `attention`, the rows, and `advice` if there is any.

    Example:
        >>> jl.plan("HuggingFaceTB/SmolLM2-360M-Instruct", length=4096, gpu="l4").fits
        True
    """
    config, objective = checked_config(config), checked_objective(objective)
    lora = None if lora is None else checked_lora(lora)
    if not isinstance(model, str) and not hasattr(model, "__fspath__"):
        raise InputError(f"model is a {type(model).__name__}; give its Hub id or folder, since plan reads no weights.")
    if (data is None) == (length is None):
        raise InputError("Give either data or a length to plan for.")
    if length is not None:
        check_number("length", length, whole=True, least=2, most=_LONGEST)
    group = _target(gpu, config)
    with contextlib.nullcontext() if gpu is None else compiling_offline():
        base = outline_model(
            model,
            group.devices[0],
            dtype=dtype,
            quantize=quantize,
            revision=revision,
            deterministic=deterministic,
            mesh=group.mesh if shard else None,
        )
        if length is not None:
            count = min(group.size * math.ceil(useful_slots(group) / length), max(config.batch_size, _MOST_MADE_UP))
            data = _made_up(count, length, base.config.vocab_size, objective.kind)
        eval_data = data if eval_data is None and metrics else eval_data
        task = _task(base, lora or default_lora(base.config), objective, data, eval_data)
        # The settings for answers are left alone without metrics, so that a run's config can be planned as it is.
        return _compile(with_metrics(task, metrics, eval_data, config) if metrics else task, config, group)


def _task(base: Model, lora: LoraConfig, objective: Objective, data: Any, eval_data: Any) -> Task:
    if isinstance(objective, GRPO):
        objective = dataclasses.replace(objective, reward=lambda: [])  # It is never called.
    if isinstance(objective, Reward | Classify):
        lora = dataclasses.replace(lora, task_type="SEQ_CLS")
    if new_tokens := getattr(getattr(data, "tokenizer", None), "new_tokens", None):
        lora = config_with_rows(lora, adaptable_sites(base, lora), list(new_tokens))
    objective = objective.for_data(None, data)
    adapter = outline_adapter(base, lora, len(getattr(objective, "classes", ())) or 1)
    return checked(base, adapter, objective, data, eval_data)


def _compile(task: Task, config: TrainConfig, group: Group) -> RunPlan:
    base = task.model
    if config.reproducible and (base.mesh is not None or not base.kernels.deterministic):
        devices_for(base, config)
    fit = memory.search(task, config, group, exact=True)
    pinning = (setting := pinned_advice(fit.offloaded)) and f"For the host's memory to hold that much, {setting}."
    return RunPlan(
        fits=fit.problem is None,
        device_bytes=int(fit.need),
        available_bytes=int(fit.limit) if math.isfinite(fit.limit) else None,
        weight_bytes=bytes_of(jax.tree.leaves(base)),
        device=group.devices[0].device_kind,
        devices=group.size,
        sharded=base.mesh is not None,
        dtype=base.dtype.name,
        remat=str(fit.plan.remat),
        attention=base.kernels.attention,
        rows_per_device=fit.plan.rows_per_device,
        row_lengths=list(getattr(make_loader(task.data, config, fit.plan, group.size), "row_lengths", ())),
        filled=occupancy(task, config, fit.plan, group)[0],
        advice=fit.problem or pinning or larger_batch_advice(task, config, fit.plan, group),
        hlo=fit.program.as_text() if fit.program else None,
        host_bytes=int(fit.offloaded),
    )


def _target(gpu: PathLike | None, config: TrainConfig) -> OutlineGroup:
    if gpu is None:
        return OutlineGroup(Group.of(config.devices).local)
    count: Any = config.devices or 1
    check_number("devices", count, whole=True, least=1, most=_MOST_DEVICES)
    return OutlineGroup(described_devices(gpu, count))


def _made_up(count: int, length: int, vocabulary: int, kind: str | None) -> Any:
    """Examples, or pairs of answers to a prompt of one token, that differ from their first token on."""

    def tokens(number: int, size: int) -> list[int]:
        return ((number + np.arange(size)) % vocabulary).tolist()

    def record(n: int) -> dict[str, Any]:
        if kind in ("unpaired", "classes"):
            return {"input_ids": tokens(n, length), "label": n % 2}
        if kind != "preference":
            return {"input_ids": tokens(n, length)}
        return {"prompt_ids": tokens(n, 1), "chosen_ids": tokens(0, length - 1), "rejected_ids": tokens(1, length - 1)}

    objective = next(name for name, own in KINDS.items() if own == (kind if kind in KINDS.values() else None))
    records = [record(n) for n in range(count if kind != "classes" else max(count, 2))]
    return load_data(records, max_length=None, progress=False, objective=objective)
