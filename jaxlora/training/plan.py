"""`plan`: whether a run fits a device, found by compiling its step from shapes alone."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlora.config import TrainConfig, checked_config
from jaxlora.core.learning import Learning
from jaxlora.core.token_rows import config_with_rows
from jaxlora.data import load_data
from jaxlora.data.text.tasks import KINDS
from jaxlora.device_memory import bytes_of, pinned_advice
from jaxlora.errors import InputError, check_number
from jaxlora.kernels.gpu.cards import compiling_offline, described_devices
from jaxlora.lora.adapter import outline_adapter
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.config import checked_config as checked_lora
from jaxlora.lora.targets import adaptable_sites
from jaxlora.models.default_lora import default_lora
from jaxlora.models.loading import outline_model
from jaxlora.models.model import Model
from jaxlora.objectives import GRPO, ClassObjective, ScoreObjective
from jaxlora.objectives.base import Objective
from jaxlora.objectives.named import checked_objective
from jaxlora.objectives.teacher import with_loaded_teacher
from jaxlora.parallel.group import Group, OutlineGroup
from jaxlora.planning import memory
from jaxlora.planning.occupancy import larger_batch_advice, occupancy, useful_slots
from jaxlora.planning.report import RunPlan
from jaxlora.rl.rewards import reward_bytes
from jaxlora.storage.files import PathLike
from jaxlora.training.job import Job
from jaxlora.training.task_metrics import Metrics

_LONGEST, _MOST_DEVICES, _MOST_MADE_UP = 2**20, 1024, 4096


def plan(
    model: PathLike,
    data: Any = None,
    config: TrainConfig | None = None,
    *,
    length: int | None = None,
    gpu: PathLike | None = None,
    lora: LoraConfig | None = None,
    objective: Any = None,
    metrics: Metrics = (),
    eval_data: Any = None,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    shard: bool = False,
    deterministic: bool = True,
) -> RunPlan:
    """Say whether a run fits, by compiling the step that `train` would run. No weights are read, and no GPU is needed.

    With `gpu`, the plan assumes that cuDNN's attention passes its check on the card, and estimates cuDNN's workspace. A
    description of a card holds XLA's GpuTargetConfigProto as text, as in xla/backends/gpu/target_config/specs of XLA's
    repository. For a card that differs only in its memory, change `device_memory_size`. The memory includes the cache
    with which `metrics` generate.

    A single CPU device runs two micro-batches at once, and so needs the working memory twice, unless `remat` is "full".

    On a CPU, and for "offload", all the devices together may use 90% of the host's memory. Other programs are not
    counted, so that the same run gets the same plan, and nor are Python and the compiler. To offload over 64 GiB, JAX
    needs XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB, and a message gives the value. A single CPU device holds its working memory
    until the run ends. Inside a `with` block that changes a setting of JAX, it runs one micro-batch at a time.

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
        A record, whose `text()` is a report. `fits` is the answer, and `advice` says what to change, if anything.
        `device_bytes` is what each device needs, `available_bytes` what it may use, and `host_bytes` what the host
        keeps for it with `remat="offload"`. `weight_bytes`, `dtype`, `device`, `devices` and `sharded` say what the
        plan is for. `remat`, `attention` ("cudnn" or "portable"), `rows_per_device` and `row_lengths` say how the step
        would run, and `filled` is the share of the rows that is not padding.

    Example:
        >>> jl.plan("HuggingFaceTB/SmolLM2-360M-Instruct", length=4096, gpu="l4").fits
        True
    """
    config, objective = checked_config(config), checked_objective(objective, data)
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
        trainer = _trainer(base, lora or default_lora(base.config), objective, data, config, group)
        # The settings for answers are left alone without metrics, so that a run's config can be planned as it is.
        job = Job(trainer, config if metrics else config.for_trainer(), eval_data, metrics)
        if isinstance(objective, GRPO):
            job.source.resident_bytes = reward_bytes(objective.reward, group.devices[0])
        return _compile(job)


class _OutlineTrainer(Learning):
    """One whose adapter has shapes in place of arrays, and already has any head and rows."""

    def _adapt_to(self, data: Any, earlier_runs: Any) -> Objective | None:
        return self.objective


def _trainer(base: Model, lora: LoraConfig, objective: Objective, data: Any, config: TrainConfig, group: Group) -> Any:
    if isinstance(objective, GRPO):
        objective = dataclasses.replace(objective, reward=lambda: [])  # It is never called.
    if isinstance(objective, ScoreObjective | ClassObjective):
        lora = dataclasses.replace(lora, task_type="SEQ_CLS")
    if new_tokens := getattr(getattr(data, "tokenizer", None), "new_tokens", None):
        lora = config_with_rows(lora, adaptable_sites(base, lora), list(new_tokens))
    objective = with_loaded_teacher(objective, base, group, outline=True).for_data(None, data)
    adapter = outline_adapter(base, lora, len(getattr(objective, "classes", ())) or 1)
    trainer = _OutlineTrainer(base, adapter, config.for_trainer(), group, objective, None)
    trainer.prepare(data, fit=False)
    return trainer


def _compile(job: Job) -> RunPlan:
    trainer, base, work, group = job.trainer, job.model, job.trainer.work, job.trainer.group
    fit = memory.search(work, trainer.compiler(job.objective), answering=job.answering_bytes, exact=True)
    pinning = (setting := pinned_advice(fit.offloaded)) and f"For the host's memory to hold that much, {setting}."
    return RunPlan(
        fits=fit.problem is None,
        device_bytes=int(fit.need),
        available_bytes=int(fit.limit) if math.isfinite(fit.limit) else None,
        weight_bytes=bytes_of(jax.tree.leaves((work.model, work.teacher)))
        + work.source.resident_bytes
        + work.tower_bytes[0],
        device=group.devices[0].device_kind,
        devices=group.size,
        sharded=base.mesh is not None,
        dtype=base.dtype.name,
        remat=str(fit.plan.remat),
        attention=base.kernels.attention,
        rows_per_device=fit.plan.rows_per_device,
        row_lengths=list(getattr(work.loader(fit.plan), "row_lengths", ())),
        filled=occupancy(work, fit.plan)[0],
        advice=fit.problem or pinning or larger_batch_advice(work, fit.plan),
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
