"""What a `Trainer` settles around its updates: the starting adapter, the optimiser, the plan and the placed state."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.batch import Batch
from jaxlora.config import TrainConfig, total_steps
from jaxlora.core import fingerprint
from jaxlora.core.formats import report_ending, run_format
from jaxlora.core.inputs import check_base, source_of
from jaxlora.core.loss_scale import first_scale
from jaxlora.core.optimizer import make_optimizer
from jaxlora.core.policy import Policy
from jaxlora.core.step import Learner, UpdateRule
from jaxlora.core.token_rows import with_token_rows
from jaxlora.data import Dataset, Update
from jaxlora.data.pack.update import with_blanks
from jaxlora.data.source import Source
from jaxlora.device_memory import advising
from jaxlora.errors import InputError, logger
from jaxlora.lora.chat_format import ChatFormat
from jaxlora.objectives import ClassObjective, Objective, ScoreObjective
from jaxlora.objectives.base import as_given
from jaxlora.objectives.named import checked_objective
from jaxlora.parallel.group import Group
from jaxlora.planning import memory, occupancy
from jaxlora.planning.choices import Plan, Work


class Learning(Policy):
    """Nothing is placed until it is needed, because the data may still add rows or a head to the adapter."""

    def __init__(
        self, model: Any, adapter: Any, config: TrainConfig, group: Group, objective: Any, optimizer: Any
    ) -> None:
        check_base(model, config)
        super().__init__(model, adapter, adapter, config, group)
        self.objective = None if objective is None else checked_objective(objective)
        self.given_adapter = adapter
        self.steps = config.steps  # The length of the schedule. Without that setting, the data gives it.
        optimizer = make_optimizer(config, self.steps or 1, adapter, optimizer)
        self.rule = UpdateRule(optimizer, first_scale=first_scale(model))
        self.source: Source | None = None  # The data that was last prepared.
        self.positions: dict[str, int] = {}  # For each data set's fingerprint, its next update.
        self.handed_out: dict[str, int] = {}  # And the update after the last one that was asked for.
        self.tables: dict[str, np.ndarray] = {}  # The reference policy's values, for each data set and objective.
        self.loaded_format: ChatFormat | None = None
        self._learner: Learner | None = None
        self._trained_with = self.objective
        self._checked: dict[tuple[Any, ...], Objective] = {}
        self._fitted: dict[Objective, float] = {}  # For each objective, the largest micro-batch known to fit.

    def prepare(self, data: Any, earlier_runs: Sequence[Any] = (), *, fit: bool = True) -> Source:
        """Take up `data`: give the adapter what that needs, and settle the schedule and the plan."""
        if self.source is not None and data is self.source:
            return self.source
        dataset, objective = data.dataset if isinstance(data, Source) else data, self.objective
        own = checked_objective(None, dataset, self.start)
        objective = objective or (own if isinstance(own, ScoreObjective | ClassObjective) else None)
        objective = objective and objective.for_data(self.start, dataset)
        start = self._starting_adapter(objective, dataset, earlier_runs)
        if self.steps_done and getattr(start, "config", None) != getattr(self.start, "config", None):
            raise InputError("This data needs a head or new tokens' rows. Make a new Trainer from trainer.adapter.")
        if not self.steps_done and start is not self.start:
            self.start = self.reference = start
            self.release()
        is_prompts = isinstance(dataset, Dataset) and dataset.kind == "prompts"  # The objective gets their answers.
        if self.objective and objective and (not is_prompts or objective.kind == "prompts" or not fit):
            objective.check(self.model, self.start, data if dataset is None else dataset)
        source = data if isinstance(data, Source) else source_of(self.model, objective, data)
        if self.source is None and self.positions and source.fingerprint not in self.positions:
            logger.warning("The loaded trainer has not seen this data, so it starts at the first example.")
        if self.source is None:
            report_ending(dataset, self.start)
        self.objective, self.source, self._fitted = self.objective and objective, source, {}
        self._trained_with = self.objective or self._trained_with
        self.steps = max(self.steps or 0, total_steps(self.config, source.steps_per_epoch(self.config.batch_size)))
        optimizer = make_optimizer(self.config, self.steps, self.start, self.rule.optimizer.custom)
        self.rule = dataclasses.replace(self.rule, optimizer=optimizer)
        earlier = self.plan if source.fingerprint in self.positions else None
        if fit and self.objective and not is_prompts:
            self.fit(earlier)
        else:
            plan = self.work.first_plan(earlier)
            self.plan = plan if earlier else occupancy.filled(plan, self.work)
        return source

    def _starting_adapter(self, objective: Objective | None, data: Any, earlier_runs: Sequence[Any]) -> Any:
        start = objective.prepare(self.model, self.start, self.config.seed) if objective else self.start
        return with_token_rows(self.model, start, data, earlier_runs)

    @property
    def work(self) -> Work:
        assert self.source is not None
        return Work(self.model, self.start, self.source, self.config, self.group)

    @property
    def format(self) -> ChatFormat | None:
        if self.loaded_format:
            return self.loaded_format
        return run_format(self.model, self.reference, getattr(self.source, "dataset", None), self._trained_with)

    def objective_for(self, update: Update, given: Any) -> Objective:
        """The objective of a step, checked against the update's data when the two first meet."""
        data = update.data
        if data is not None and self.source is None:
            self.prepare(data)
        if self.config.needs_length and (self.steps is None or self.steps_done >= self.steps):
            raise InputError("The schedule must know how many steps the loop makes. Set steps in the TrainConfig.")
        if given is None and self.objective is None and data is None:
            raise InputError("This update does not say what to minimise. Give step an objective.")
        objective = checked_objective(self.objective if given is None else given, data, self.start)
        if data is not None and objective is not self.objective:
            if (key := (objective, data.fingerprint)) not in self._checked:
                objective = objective.for_data(self.start, data)
                objective.check(self.model, self.start, data)
                if objective.prepare_data(data).fingerprint != data.fingerprint:
                    raise InputError("This objective numbers the data's classes anew. Give it to Trainer(objective=).")
                self._checked[key] = objective
            objective = self._checked[key]
        self._trained_with, self.loaded_format = objective, None
        return objective

    def differentiated(self, objective: Objective) -> Any:
        """What the devices differentiate. A sweep wraps it, to do so for each trial."""
        return objective

    def reference_table(self, objective: Objective, update: Update | None = None) -> np.ndarray | None:
        """Where reference values are kept, for the data of `update` or else for the prepared data.

        In 16 bits a sequence's log-probability depends on its place in a row by enough to swamp an early margin. So
        there, an update's values are forgotten, to be computed on its own rows.
        """
        data = update.data if update else self.work.source.dataset
        if data is None or not objective.needs_reference:
            return None
        identity = json.dumps([data.fingerprint, fingerprint.described(as_given(objective))])
        if (key := hashlib.sha256(identity.encode()).hexdigest()[:16]) not in self.tables:
            self.tables[key] = np.full(data.n_sequences, np.nan, np.float32)
        for batch in update.batches if update and getattr(self.model, "dtype", np.float32) != np.float32 else ():
            self.tables[key][batch.sequence_id[batch.sequence_id >= 0]] = np.nan
        return self.tables[key]

    def fit(self, earlier: Plan | None = None, *, step: int | None = None, answering: int = 0) -> None:
        """Find the fastest plan that fits in memory, for the trainer's own objective."""
        assert self.objective is not None
        first = self.positions.get(self.work.source.fingerprint, 0) if step is None else step
        self.plan = memory.fit_plan(self.work, self.compiler(self.objective), earlier, step=first, answering=answering)
        self._fitted[self.objective] = math.inf

    def check_memory(self, update: Update, objective: Objective) -> None:
        """For an objective that was not planned for. The rows are already cut, so only the recomputing can change."""
        largest = max(update.batches, key=memory.slots_of, default=None)
        if self.source and largest is not None and memory.slots_of(largest) > self._fitted.get(objective, 0):
            self.plan = memory.fit_plan(self.work, self.compiler(objective), self.plan, only=largest)
            self._fitted[objective] = memory.slots_of(largest)
        self.placed.set_remat(self.plan.remat)

    def compiler(self, objective: Objective) -> memory.Compiler:
        """It compiles the very program that an update runs, which is then found in JAX's cache."""

        def compile_step(plan: Plan, batch: Any) -> tuple[Any, int]:
            self.placed.set_remat(plan.remat)
            self.placed.compares_passes |= objective.compares_passes
            learner = self._learner or self.placed_like_learner(self.start)
            program = self.placed.compile_step(self.differentiated(objective), learner, self.blank(batch, objective))
            return program, self.placed.concurrent_batches

        return compile_step

    def blank(self, batch: Any, objective: Objective) -> Any:
        """`batch` with zeros in place of what a step adds to it."""
        if not isinstance(batch, Batch):
            return batch
        if objective.needs_reference and batch.reference is None:
            batch = dataclasses.replace(batch, reference=np.zeros(batch.sequence_id.shape, np.float32))
        return with_blanks(batch, objective.added_extras)

    def placed_like_learner(self, adapter: Any) -> Learner:
        """Enough of a learner to differentiate with: it has no optimiser's state."""
        zero = np.zeros((), np.int32)
        return self.group.replicate(Learner(adapter, (), zero, zero, self.rule.first_scale))

    def first_learner(self) -> Learner:
        """The state before the first update. It is on the host, where its zeros take no memory."""

        def compact(leaf: jax.Array) -> np.ndarray:
            host = np.asarray(leaf)
            return (
                host if host.reshape(-1).view(np.uint8).any() else np.broadcast_to(np.zeros((), host.dtype), host.shape)
            )

        with advising(
            "making the optimiser's state", self.group.local[0], "use a smaller adapter", "quantise the model"
        ):
            return jax.tree.map(compact, jax.jit(type(self.rule).start)(self.rule, self.start))

    @property
    def learner(self) -> Learner:
        """The adapter and the optimiser's state, on the devices."""
        if self._learner is None:
            self._learner = self.group.replicate(self.first_learner())
        return self._learner

    @learner.setter
    def learner(self, placed: Learner) -> None:
        self._learner = placed

    @property
    def placed_adapter(self) -> Any:
        return self.learner.adapter

    @property
    def is_placed(self) -> bool:
        return self._learner is not None

    def restore(self, learner: Learner) -> None:
        """Go on from a state on the host."""
        self._learner, self.steps_done, self.handed_out = self.group.replicate(learner), int(learner.step), {}

    def release(self, group: Group | None = None) -> None:
        """Give up all that is on the devices, and go on later with those of `group`."""
        self._learner, self.group = None, group or self.group
        for name in ("placed", "placed_reference"):
            vars(self).pop(name, None)
