"""What a run has beside its `Trainer`: validation data, metrics, rewards, a folder and a state to start from."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlora.config import TrainConfig
from jaxlora.core import Trainer
from jaxlora.core.policy import Policy, new_table
from jaxlora.core.step import Stats
from jaxlora.data import Dataset, Update
from jaxlora.data.read.splits import check_apart
from jaxlora.errors import InputError
from jaxlora.inference import decoding
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.objectives import GRPO, Distill
from jaxlora.planning.choices import Plan
from jaxlora.rl.distill import DistillSource
from jaxlora.rl.grpo import Answers, RolloutSource
from jaxlora.rl.recorded import with_rewards
from jaxlora.runs.checkpoints import Progress, Snapshot
from jaxlora.runs.folder import Folder
from jaxlora.runs.run import Run
from jaxlora.training.best import Judge
from jaxlora.training.class_metrics import FIGURES, ClassMetrics
from jaxlora.training.evaluation import checked_source, task_metrics, validate
from jaxlora.training.task_metrics import Metric, Metrics

_HANG_SECONDS = 1800
_SHOWN = 8


class Job:
    """A sweep overrides the methods from `policy` on, to act for each trial."""

    judge_type = Judge

    def __init__(self, trainer: Trainer, config: TrainConfig, eval_data: Any, metrics: Metrics = ()) -> None:
        assert trainer.objective is not None and trainer.source is not None
        self.trainer, self.config, self.objective, self.model = trainer, config, trainer.objective, trainer.model
        if isinstance(self.objective, GRPO):
            source = RolloutSource(self.objective, self.model, trainer.start, trainer.source.dataset)
            trainer.prepare(source, fit=False)
        elif isinstance(self.objective, Distill) and self.objective.on_policy:
            trainer.prepare(DistillSource(self.objective, self.model, trainer.start, trainer.source.dataset), fit=False)
        self.source, self.steps, sets = trainer.source, int(trainer.steps or 0), _named(eval_data)
        self.steps_per_epoch = self.source.steps_per_epoch(config.batch_size)
        self.eval_sets = {name: checked_source(trainer, self.objective, each) for name, each in sets.items()}
        for each in sets.values():
            check_apart(self.source.dataset, each)
            if missing := sorted(
                getattr(self.source.dataset, "extras", {}).keys() - getattr(each, "extras", {}).keys()
            ):
                raise InputError(f"eval_data lacks the extra {missing[0]!r}. Read it with the same extras as data.")
        options = config.eval_max_new_tokens, config.eval_temperature, config.eval_samples, config.seed
        self.metrics = task_metrics(self.objective, metrics, sets, self.model, trainer.start, *options)
        for each in (self.source, *self.eval_sets.values()):
            if isinstance(each, RolloutSource):
                each.max_steps = self.steps
        # The reference policy's values, by their names in a checkpoint. Each is NaN until its sequence is met.
        self.references: dict[str, np.ndarray] = {}
        if (table := trainer.reference_table(self.objective)) is not None:
            self.references = {"data": table} | {
                _table_name(n): new_table(x.dataset) for n, x in self.eval_sets.items()
            }
        self.settings: dict[str, Any] = {}
        self.folder: Folder | None = None
        self.is_saved = True  # Whether the folder holds `start`, or need not. A new branch starts from another's.
        self.start = Snapshot(Progress(), None)
        self.chat_format: ChatFormat | None = None

    @property
    def metric_functions(self) -> Mapping[str, Metric]:
        return next((each.functions for each in self.metrics.values()), {})

    @property
    def measured(self) -> list[str]:
        """The names of what an evaluation gives besides the objective's own metrics."""
        classifies = any(isinstance(each, ClassMetrics) for each in self.metrics.values())
        return list(dict.fromkeys(["loss", *self.metric_functions, *FIGURES * classifies]))

    @property
    def answering_bytes(self) -> int:
        sizes = filter(None, (each.sizes for each in self.metrics.values()))
        return max((decoding.working_bytes(self.model, *each) for each in sizes), default=0)

    @property
    def ended(self) -> bool:
        """Whether the run had nothing left to do when this process took it up."""
        return self.start.progress.ending(self.steps, self.config.patience) is not None

    @property
    def hang_seconds(self) -> float | None:
        """A lone CPU never waits for another device, and one long example can keep it busy for an hour."""
        can_hang = self.trainer.group.spans_processes or self.trainer.group.local[0].platform != "cpu"
        return self.config.hang_timeout or (_HANG_SECONDS if can_hang else None)

    def latest_answers(self) -> dict[str, list[dict[str, Any]]]:
        """For trackers, the first few answers that the metrics saw in each validation set."""
        tables = {}
        for name, measure in self.metrics.items():
            if seen := next((each["arguments"] for each in measure.latest.values()), None):
                columns = {key.removesuffix("s"): x[:_SHOWN] for key, x in seen.items() if key != "probabilities"}
                rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
                tables[f"eval/{name}_samples" if name else "eval/samples"] = rows
        return tables

    def trained_format(self) -> ChatFormat | None:
        box = getattr(self.source, "toolbox", None)
        return with_rewards(self.trainer.format, self.objective, box.names if box else ())

    def fit(self, earlier: Plan | None = None) -> None:
        """Find a plan that fits in memory. That compiles the step, so a finished run is left as it is."""
        if not self.ended:
            self.trainer.fit(earlier, step=self.start.progress.step, answering=self.answering_bytes)

    def compile_ahead(self) -> None:
        """Sampled answers may first need a row's length at any step, so all are compiled at the start."""
        if isinstance(self.source, RolloutSource | DistillSource):
            trainer, loader = self.trainer, self.source.loader_for(self.trainer)
            batches = [loader.empty_batch(length) for length in loader.row_lengths]
            blanks = [trainer.blank(batch, self.objective) for batch in batches]
            trainer.placed.compile_ahead(trainer.differentiated(self.objective), trainer.learner, blanks)
            if isinstance(self.source, RolloutSource) and self.objective.compares_passes:
                self.source.compile_logprobs(self.policy(), batches)

    def validated(self, policy: Policy) -> dict[str, float]:
        tables = {name: self.references.get(_table_name(name)) for name in self.eval_sets}
        return validate(policy, self.objective, self.eval_sets, self.metrics, tables)

    def policy(self) -> Policy:
        return self.trainer

    def answered(self, update: Update, state: Any) -> Answers:
        """The rows of sampled answers to an update's prompts. Other updates are trained on as they are."""
        if isinstance(self.source, RolloutSource | DistillSource):
            return self.source.answered(self.trainer, update, state.pending_rollout)
        return Answers(update)

    def summary(self, stats: Stats) -> Stats:
        return stats

    def validate(self, state: Any) -> dict[str, float]:
        return self.validated(self.trainer)

    def exported(self, adapter: Any, run: Run, progress: Progress) -> Any:
        """What goes to OUT/adapter, given the run's result."""
        return adapter


def _table_name(eval_set: str) -> str:
    return f"eval_data:{eval_set}" if eval_set else "eval_data"


def _named(eval_data: Any) -> Mapping[str, Any]:
    """The validation sets by name. A dict of arrays is one set."""
    if not isinstance(eval_data, Mapping) or not any(isinstance(each, Dataset) for each in eval_data.values()):
        return {} if eval_data is None else {"": eval_data}
    for name in eval_data:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"A validation set has the name {name!r}; use letters, digits, '_', '-' and '.'.")
    return eval_data
