"""An adapter on the devices, and what can be asked of it without changing it. `Trainer` adds the updates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlora.config import TrainConfig
from jaxlora.core import programs
from jaxlora.core.loss_scale import check_forward
from jaxlora.core.programs import PlacedModel
from jaxlora.core.prompts import PromptSource
from jaxlora.data import Dataset, Update
from jaxlora.data.pack.groups import pack_groups
from jaxlora.data.pack.loader import with_reference
from jaxlora.data.pack.row_lengths import steady_packer
from jaxlora.data.pack.update import sequences_in
from jaxlora.data.source import Order
from jaxlora.errors import InputError, check_number
from jaxlora.inference import Rollout, Trajectory
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.images import adapts_tower
from jaxlora.inference.rollouts import Sampler
from jaxlora.kernels import kernels_for
from jaxlora.lora.adapter import vocabulary_of
from jaxlora.models.decoder import check_length, check_model, check_tokens
from jaxlora.models.model import Model
from jaxlora.objectives import Loss, Objective
from jaxlora.parallel.group import Group
from jaxlora.planning.choices import Plan


def new_table(data: Dataset) -> np.ndarray:
    """Room for each sequence's reference value, which is NaN until it has been computed."""
    return np.full(data.n_sequences, np.nan, np.float32)


class Policy:
    """`start` is the adapter on the host, and `reference` that of the reference policy. None is the base alone."""

    def __init__(self, model: Any, start: Any, reference: Any, config: TrainConfig, group: Group) -> None:
        model = model.with_tower() if isinstance(model, Model) and adapts_tower((start, reference)) else model
        self.model, self.start, self.reference, self.config, self.group = model, start, reference, config, group
        kernels = kernels_for(group.local[0])
        self.plan = Plan(config.remat, config.row_length or kernels.row_length, config.rows_per_device or 1)
        self.steps_done = 0

    @functools.cached_property
    def placed(self) -> PlacedModel:
        return PlacedModel(self.group, self.model, reproducible=self.config.reproducible)

    @functools.cached_property
    def placed_adapter(self) -> Any:
        return self.group.replicate(self.start)

    @functools.cached_property
    def placed_reference(self) -> Any:
        return self.group.replicate(self.reference)

    def logprobs(self, update: Update, *, reference: bool = False, temperature: float = 1.0) -> dict[int, np.ndarray]:
        """Compute the log-probability of every label of an update, with no dropout and no gradient.

        From then on, a model in 16 bits rounds its steps as it does this pass, so that the two can be compared.

        Args:
            update: From `updates` or `pack`.
            reference: Use the adapter that training started from, and not the one trained so far.
            temperature: The logits are divided by this.

        Returns:
            A float32 array for each sequence, by its `sequence_id`. `Update.with_extras` takes this as it is.

        Example:
            >>> update = update.with_extras(old_logprob=trainer.logprobs(update))
        """
        check_number("temperature", temperature, above=0)
        batches = [dataclasses.replace(batch, reference=None, extras={}) for batch in self.checked(update).batches]
        values = self._values(programs.logprobs, temperature, batches, reference=reference)
        pairs = zip(batches, values, strict=True)
        found = {number: own[labels] for batch, own in pairs for number, _, labels in sequences_in(batch)}
        return dict(sorted(found.items()))

    def pack(self, groups: Sequence[Sequence[Trajectory]], *, keep: Any = None) -> Update:
        """Lay out answers in rows, with each group's prompt held once. Their sampled tokens are the labels.

        Args:
            groups: What `sample` gave, or a list with a list of trajectories for each prompt.
            keep: True or False for each trajectory, as in an array [prompts, generations]. By default, all are kept.

        Returns:
            An update for `step`. A trajectory's `sequence_id` is its place among all of them, kept or not.

        Example:
            >>> update = trainer.pack(rollout, keep=advantages != 0).with_extras(advantage=advantages.ravel())
        """
        check_model(self.model)
        if not all(isinstance(each, Sequence) and all(isinstance(x, Trajectory) for x in each) for each in groups):
            raise InputError("pack takes a list with a list of trajectories for each prompt, as sample gives.")
        flat = [each for group in groups for each in group]
        flags = np.ones(len(flat)) if keep is None else np.hstack([*keep, []]) if np.iterable(keep) else ()
        if len(flags) != len(flat):
            raise InputError(f"keep must have a value for each of the {len(flat)} trajectories.")
        longest = max((len(each.tokens) for each in flat), default=0)
        if isinstance(groups, Rollout):
            layout = self.plan_for(groups.sampler.data).layout(self.config, self.group.size)
            loader = PromptSource(groups.sampler).loader(Order(self.config.batch_size), layout)
            # Tools' schemas and observations can make a sequence longer than the data's prompts are.
            shares = loader.layout.share_prefixes and can_share_prefixes(self.model, longest)
            packer, layout = loader.packer, dataclasses.replace(loader.layout, share_prefixes=shares)
        else:
            check_length(self.model, longest, "A trajectory has")
            ids = np.hstack([0, *(each.tokens for each in flat)])
            check_tokens(vocabulary_of(self.model, self.start), np.maximum(ids, 0) if self.model.config.vision else ids)
            layout = self.plan.layout(self.config, self.group.size)
            layout = dataclasses.replace(layout, share_prefixes=can_share_prefixes(self.model, longest))
            packer = steady_packer([layout.row_length], layout)
        kept, names = iter(flags), {name for each in flat for name in each.extras}
        sequences = [[(each.tokens, each.sampled) if next(kept) else None for each in group] for group in groups]
        extras = {name: {n: each.extras[name] for n, each in enumerate(flat) if name in each.extras} for name in names}
        update = pack_groups(self.steps_done, sequences, packer, layout).with_extras(**extras)
        return dataclasses.replace(update, origin=getattr(groups, "origin", None))

    def plan_for(self, data: Any) -> Plan:
        return self.plan

    def draw(self, sampler: Sampler, indices: Sequence[int], round_: int, *, compile_all: bool = False) -> Rollout:
        """Answers to prompts of the sampler's data. They depend on the adapter, the seed, `round_` and the index."""
        config, places = self.config, self.placed.copies(self.placed_adapter)
        size, options = min(config.batch_size, len(sampler.data)), {"reproducible": config.reproducible}
        key = config.seed, round_
        return sampler.sample(
            self.group, places, indices, key, size, self.placed.beat, compile_all=compile_all, **options
        )

    def losses(self, update: Update, objective: Objective, table: np.ndarray | None) -> list[Loss]:
        """Each micro-batch's sums, as host arrays with an entry for each device."""
        update = self.with_extras(self.with_references(update, objective, table), objective)
        found = self.placed.results(programs.losses, objective, self.placed_adapter, update.batches)
        check_forward(self.model, [each.total for each in found], "The evaluation's loss")
        return found

    def with_extras(self, update: Update, objective: Objective) -> Update:
        """`update` with the extras that the objective adds, unless it has them."""
        is_whole = all(name in batch.extras for batch in update.batches for name in objective.added_extras)
        return update if is_whole else objective.add_extras(self, update)

    def with_references(self, update: Update, objective: Objective, table: np.ndarray | None) -> Update:
        """`update` with each `batch.reference`. `table` keeps the values by `sequence_id`, and is NaN until then."""
        self.placed.compares_passes |= objective.compares_passes
        if not objective.needs_reference or all(batch.reference is not None for batch in update.batches):
            return update
        if table is None:
            table = np.full(max(batch.sequence_id.max() for batch in update.batches) + 1, np.nan, np.float32)

        def unknown(ids: Any) -> np.ndarray:
            return (ids >= 0) & np.isnan(table[ids])

        wanted = [batch for batch in update.batches if unknown(batch.sequence_id).any()]
        for batch, values in zip(wanted, self._values(programs.references, objective, wanted), strict=True):
            # Row by row, so that a sequence held in two rows gets the first one's value on any number of devices.
            for ids, row in zip(batch.sequence_id, values, strict=True):
                new = unknown(ids)
                table[ids[new]] = row[new]
        return dataclasses.replace(update, batches=[with_reference(batch, table) for batch in update.batches])

    def _values(self, program: Any, static: Any, batches: Sequence[Any], *, reference: bool = True) -> list[np.ndarray]:
        self.placed.compares_passes = True
        found = self.placed.results(
            program, static, self.placed_reference if reference else self.placed_adapter, batches
        )
        for each in found:
            check_forward(self.model, each, "A reference log-probability" if reference else "A log-probability")
        return [each.reshape(len(batch.row), -1) for batch, each in zip(batches, found, strict=True)]

    def checked(self, update: Update) -> Update:
        if not isinstance(update, Update):
            raise InputError(f"Expected an update from the trainer's updates or pack, not a {type(update).__name__}.")
        if getattr(update.data, "kind", None) == "prompts":
            raise InputError("This update holds prompts with no answers. Use trainer.pack(trainer.sample(update)).")
        if any(len(batch.row) % self.group.size for batch in update.batches):
            raise InputError(f"This update was not cut for {self.group.size} devices. Take it from trainer.updates.")
        return update
