"""What a `Trainer` settles around its updates: the starting adapter, the optimiser, the plan and the placed state."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlora.batch import Batch
from jaxlora.config import TrainConfig, total_steps
from jaxlora.core import fingerprint
from jaxlora.core.formats import report_ending, run_format
from jaxlora.core.inputs import check_base, check_data, source_of
from jaxlora.core.loss_scale import first_scale
from jaxlora.core.optimizer import default_rate, make_optimizer
from jaxlora.core.policy import Policy, new_table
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
from jaxlora.objectives.teacher import teacher_of, with_loaded_teacher
from jaxlora.parallel.group import Group
from jaxlora.planning import memory, occupancy
from jaxlora.planning.choices import Plan, Work
from jaxlora.storage import store

_MANY_OBJECTIVES = 8


class Learning(Policy):
    """The state of a `Trainer`. Nothing is placed until it is needed, since the data may still change the adapter.

    It keeps a source, a plan and a position for each data set, by its fingerprint. `source` and `plan` are those of the
    data that was last trained on or, before the first step, last prepared.
    """

    def __init__(
        self, model: Any, adapter: Any, config: TrainConfig, group: Group, objective: Any, optimizer: Any
    ) -> None:
        check_base(model, config)
        super().__init__(model, adapter, adapter, config, group)
        self.objective = None if objective is None else with_loaded_teacher(checked_objective(objective), model, group)
        self.given_adapter, self._trained_with = adapter, self.objective
        self.given_config, self.config = config, config.with_default_rate(default_rate(self.objective, optimizer))
        optimizer = make_optimizer(self.config, config.steps or 1, adapter, optimizer)
        self.rule = UpdateRule(optimizer, first_scale=first_scale(model))
        self.steps_per_epoch: int | None = None  # Of the first data that is trained on. The schedule goes by it.
        self.source: Source | None = None
        self.sources: dict[str, Source] = {}
        self.plans: dict[str, Plan] = {}
        self.positions: dict[str, int] = {}  # The update after the last one that was trained on.
        self.tables: dict[str, np.ndarray] = {}  # The reference policy's values, for each data set and objective.
        self.loaded_format: ChatFormat | None = None
        self.has_stepped = False  # Since it was made or restored.
        self._learner: Learner | None = None
        self._table_owners: dict[str, Objective] = {}
        self._checked: dict[tuple[Objective, Any], Objective] = {}
        self._fitted: dict[tuple[Objective, str], float] = {}  # The largest micro-batch that is known to fit.

    def prepare(self, data: Any, earlier_runs: Sequence[Any] = (), *, fit: bool = True) -> Source:
        """Give the adapter what `data` needs, and choose its rows. Before the first step, that includes the memory."""
        if self.source is not None and data is self.source:
            return self.source
        dataset = data.dataset if isinstance(data, Source) else data
        objective = self._adapt_to(dataset, earlier_runs)
        has_answers = getattr(dataset, "kind", None) != "prompts"  # An objective may be meant for those still to come.
        if self.objective and objective and (has_answers or objective.kind == "prompts" or not fit):
            objective.check(self.model, self.start, dataset)
            self.objective = self._trained_with = objective
            if isinstance(dataset, Dataset):
                self._checked[objective, objective.prepare_data(dataset).fingerprint] = objective
        source = data if isinstance(data, Source) else source_of(self.model, objective, data)
        if (name := source.fingerprint) in self.sources and source is not data:
            return self.sources[name]
        if not self.sources:
            report_ending(dataset, self.start)
            if self.positions and name not in self.plans:
                logger.warning("The loaded trainer has not seen this data, so it starts at the first example.")
        # Prompts get their rows anew once the length of their answers is known.
        earlier = self.plans.get(name) if source is not data or name in self.positions else None
        plan = (work := self.work_for(source)).first_plan(earlier)
        self.sources[name], self.plans[name] = source, plan if earlier else occupancy.filled(plan, work)
        if not self.steps_done:
            self.take_up(name)
            if fit and self.objective and has_answers:
                self.fit(earlier)
        return source

    def _adapt_to(self, data: Any, earlier_runs: Sequence[Any]) -> Objective | None:
        """Give the adapter its head and its tokens' rows. Returns the objective that decided, if one did."""
        own = checked_objective(None, data, self.start)
        objective = self.objective or (own if isinstance(own, ScoreObjective | ClassObjective) else None)
        objective = objective and objective.for_data(self.start, data)
        start = (
            objective.prepare(self.model, self.start, self.config.seed) if objective and not self.plans else self.start
        )
        start = with_token_rows(self.model, start, data, earlier_runs)
        if start is not self.start:
            if self.steps_done:
                raise InputError("This data needs rows for new tokens. Make a new Trainer from trainer.adapter.")
            self.start = self.reference = start
            self.release()
        return objective

    def take_up(self, name: str) -> None:
        """Make a prepared data set the one that is trained on. Once training has begun, the recomputing stays."""
        self.source, plan = self.sources[name], self.plans[name]
        self.plan = dataclasses.replace(plan, remat=self.plan.remat) if self.steps_done else plan
        if not self.steps_done:
            self.set_schedule(self.source.steps_per_epoch(self.config.batch_size))

    def set_schedule(self, steps_per_epoch: int | None) -> None:
        self.steps_per_epoch, custom = steps_per_epoch, self.rule.optimizer.custom
        self.rule = dataclasses.replace(
            self.rule, optimizer=make_optimizer(self.config, self.steps or 1, self.start, custom)
        )

    @property
    def steps(self) -> int | None:
        """The length of the schedule, if it is known."""
        return total_steps(self.config, self.steps_per_epoch) if self.steps_per_epoch else self.config.steps

    def use(self, plan: Plan) -> None:
        self.plan = self.plans[self.work.source.fingerprint] = plan

    def plan_for(self, data: Any) -> Plan:
        return self.plans.get(data.fingerprint, self.plan)

    def work_for(self, source: Source) -> Work:
        return Work(self.model, self.start, source, self.config, self.group, teacher_of(self._trained_with))

    @property
    def work(self) -> Work:
        assert self.source is not None
        return self.work_for(self.source)

    @property
    def format(self) -> ChatFormat | None:
        dataset = getattr(self.source, "dataset", None)
        return self.loaded_format or run_format(self.model, self.reference, dataset, self._trained_with)

    def objective_for(self, update: Update, given: Any) -> Objective:
        """The objective of a step. It is checked against the adapter and the update's data when they first meet."""
        if given is None and self.objective is None and update.data is None:
            raise InputError("This update does not say what to minimise. Give step an objective.")
        objective = checked_objective(self.objective if given is None else given, update.data, self.start)
        if (key := (objective, getattr(update.data, "fingerprint", None))) not in self._checked:
            if objective is not self.objective:
                objective = with_loaded_teacher(objective, self.model, self.group).for_data(self.start, update.data)
                prepared = objective.prepare(self.model, self.start, self.config.seed)
                if prepared is not self.start and store.hash_tree(prepared) != store.hash_tree(self.start):
                    raise InputError("This objective changes the starting adapter. Give it to Trainer(objective=...).")
            if update.data is not None:
                check_data(self.model, self.start, objective, update.data)
            elif teacher := teacher_of(objective):
                source = self.source
                teacher.check(self.model, self.start, source and source.dataset, source.longest if source else 0)
            self._checked[key] = objective
            if len(self._checked) == _MANY_OBJECTIVES:
                logger.warning(
                    "Each new objective is compiled anew. Pass a value that changes with update.with_extras."
                )
        self._trained_with, self.loaded_format = self._checked[key], None
        return self._checked[key]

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
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        # A class that has been defined again has the same name, and may compute other values.
        if key not in self.tables or self._table_owners.setdefault(key, objective) != objective:
            self.tables[key], self._table_owners[key] = new_table(data), objective
        for batch in update.batches if update and getattr(self.model, "dtype", np.float32) != np.float32 else ():
            self.tables[key][batch.sequence_id[batch.sequence_id >= 0]] = np.nan
        return self.tables[key]

    def fit(self, earlier: Plan | None = None, **options: Any) -> None:
        """Find the fastest plan that fits in memory, for the trainer's own objective."""
        assert self.objective is not None
        compile_step = self.compiler(self.objective)
        with ThreadPoolExecutor(1, "jaxlora-compile") as other:
            # Tracing the step leaves the other cores idle. The first update raises any error of the optimiser's.
            start_apply = functools.cache(lambda: other.submit(self.placed.compile_apply, self.rule, self.start))

            def compile_both(plan: Plan, batch: Any) -> tuple[Any, int]:
                start_apply()
                return compile_step(plan, batch)

            self.use(memory.fit_plan(self.work, compile_both, earlier, **options))
        self._fitted[self.objective, self.work.source.fingerprint] = math.inf

    def check_memory(self, update: Update, objective: Objective) -> None:
        """For an objective that was not planned for. The rows are already cut, so only the recomputing can change."""
        if self.source is not None and update.batches:
            key, largest = (objective, self.source.fingerprint), max(update.batches, key=memory.slots_of)
            if memory.slots_of(largest) > self._fitted.get(key, 0):
                self.use(memory.fit_plan(self.work, self.compiler(objective), self.plan, only=largest))
                self._fitted[key] = memory.slots_of(largest)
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
        self._learner, self.steps_done, self.has_stepped = self.group.replicate(learner), int(learner.step), False

    def release(self, group: Group | None = None) -> None:
        """Give up all that is on the devices, and go on later with those of `group`."""
        self._learner, self.group = None, group or self.group
        for name in ("placed", "placed_reference"):
            vars(self).pop(name, None)
