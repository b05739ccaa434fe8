"""`Trainer`: the adapter and the optimiser's state on the devices, and one update of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
import optax

from jaxlora.config import LOOP_SETTINGS, TrainConfig, checked_config, total_steps
from jaxlora.core import trainer_files
from jaxlora.core.inputs import check_trainable, devices_for
from jaxlora.core.learning import Learning
from jaxlora.core.loss_scale import check_forward
from jaxlora.core.prompts import PromptSource
from jaxlora.core.step import Stats, apply_rule, back_off, mean_metrics, without_metrics
from jaxlora.data import Update
from jaxlora.errors import InputError, check_number, logger
from jaxlora.inference import Rollout
from jaxlora.inference.checks import check_inputs
from jaxlora.inference.rollouts import Sampler
from jaxlora.inference.sampling import sampling
from jaxlora.lora.chat_format import with_format
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.parallel.startup import fix_cpu_threads
from jaxlora.storage.files import PathLike


class Trainer(Learning):
    """Your own training loop, with the devices, memory plan, packing and optimiser that `train` uses.

    `adapter` is the one trained so far, and `steps_done` counts the calls of `step`.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: The adapter to start from, which is also the reference policy. It is not changed.
        config: As for `train`. The settings for evaluating, saving and reporting are left to your loop.
        objective: The one that `step` uses unless it is given another. The rows are then planned for its memory too.
        optimizer: An optax transformation in place of AdamW.

    Example:
        >>> trainer = jl.Trainer(model, adapter, jl.TrainConfig(epochs=2))
        >>> for update in trainer.updates(data):
        ...     stats = trainer.step(update, weighted)
    """

    def __init__(
        self,
        model: Any,
        adapter: Any,
        config: TrainConfig | None = None,
        *,
        objective: Any = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        check_trainable(adapter)
        config = checked_config(config)
        if config.reproducible:
            fix_cpu_threads()
        super().__init__(model, adapter, config, devices_for(model, config), objective, optimizer)
        if unused := [name for name in LOOP_SETTINGS if getattr(self.config, name) != getattr(TrainConfig, name)]:
            logger.warning("A Trainer does not use %s. Call evaluate and trainer.save in your loop.", ", ".join(unused))
        self._samplers: dict[Any, Sampler] = {}

    @property
    def adapter(self) -> Any:
        """The adapter so far, with the format that it has been trained in."""
        return with_format(jax.device_put(self.group.fetch(self.learner.adapter)), self.format)

    def updates(self, data: Any) -> Generator[Update, None, None]:
        """Pack data into updates, from where training on it stands to the end of the config's `epochs` or `steps`.

        Args:
            data: From `load_data`, or a pytree of arrays with examples along the first axis.

        Returns:
            A generator of updates for `step`. Those of prompts are for `sample`.

        Example:
            >>> update = next(trainer.updates(data))
        """
        source = self.prepare(data)
        name, end = source.fingerprint, total_steps(self.config, source.steps_per_epoch(self.config.batch_size))
        if (first := self.positions.get(name, 0)) >= end and name in self.handed_out:
            raise InputError(f"All {end} updates of this data have been made. For more, raise epochs or steps.")
        loader = self.work.loader(self.plan)

        def each() -> Generator[Update, None, None]:
            with contextlib.closing(source.updates(loader, range(first, end))) as updates:
                for update in updates:
                    if self.steps_done >= (self.config.steps or np.inf):
                        return
                    self.handed_out[name] = update.step + 1
                    yield update

        return each()

    def step(self, update: Update, objective: Any = None) -> Stats:
        """Change the adapter once. An update that is not finite is skipped, and changes nothing but the count.

        Args:
            update: From `updates` or `pack`.
            objective: As for `train`. By default, the trainer's own, or else the one that the data was read for.

        Returns:
            The update's `loss`, `grad_norm` and `metrics`, whether it `stepped` or was `skipped`, and its
            `learning_rate`, as NumPy values.

        Example:
            >>> stats = trainer.step(update, jl.objectives.SFT())
        """
        self._batches_of(update)
        objective = self.objective_for(update, objective)
        # First the passes without gradients: the reference policy's values, and what else the objective asks for.
        update = self.with_references(update, objective, self.reference_table(objective, update))
        update = self.with_extras(update, objective)
        self.check_memory(update, objective)

        # Each device differentiates its rows of each micro-batch. The sums are added up, and then over the devices.
        placed, config, learner, rule = self.placed, self.config, self.learner, self.rule
        differentiated = self.differentiated(objective)
        sum_gradients = functools.partial(
            placed.sum_gradients, differentiated, seed=config.seed, method=config.all_reduce
        )
        (sums, seconds), scale = sum_gradients(learner, update.batches), learner.scale

        # In float16, that is done again at a lower loss scale for as long as the gradients overflow.
        while scale:
            total = np.fmin.reduce(self.group.fetch(sums.loss.total), axis=None)
            check_forward(self.model, total, f"The loss of step {self.steps_done + 1}")
            scale, again = placed.run_small(back_off, rule, scale, sums, shared=(0,))
            if not self.group.fetch(again):
                break
            del sums  # The plan has no room for it beside the next.
            sums, seconds = sum_gradients(dataclasses.replace(learner, scale=scale), update.batches)

        # The rule divides by the weight, clips and takes AdamW's step. Only now is the old state overwritten.
        metrics, sums = mean_metrics(self.group.fetch(sums.loss)), without_metrics(sums)
        self.learner, stats = placed.run_small(apply_rule, rule, learner, sums, scale, shared=(0,), donate=(1,))
        stats = self.group.fetch(stats)
        stats = dataclasses.replace(stats, metrics=metrics | stats.metrics, sync_seconds=seconds)
        self.steps_done += 1
        self.positions |= self.handed_out
        if not stats.stepped.any():
            logger.warning("Step %d was skipped: it was not finite, or had nothing to learn from.", self.steps_done)
        return stats

    def sample(
        self,
        update: Update,
        *,
        generations: int = 8,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        draw: int | None = None,
    ) -> Rollout:
        """Answer an update's prompts with the adapter as it is, on every device.

        Args:
            update: From `updates`, of data that was read with `objective="grpo"`.
            generations: How many answers to sample for each prompt.
            max_new_tokens, temperature, top_k, top_p: As for `generate`.
            draw: With the config's seed, this number sets the random draws. By default it is the update's step, so
                give another for a second, different set of answers.

        Returns:
            A list with a group of trajectories for each prompt, for `pack`.

        Example:
            >>> rollout = trainer.sample(update, generations=4, max_new_tokens=32)
            >>> texts = [[each.answer.text for each in group] for group in rollout]
        """
        if not isinstance(update, Update) or getattr(data := update.data, "kind", None) != "prompts":
            raise InputError("sample takes an update of prompts. Read them with load_data(..., objective='grpo').")
        check_number("draw", draw := update.step if draw is None else draw, whole=True, least=0, below=2**32)
        if (key := (data.fingerprint, generations, max_new_tokens, temperature, top_k, top_p)) not in self._samplers:
            check_number("generations", generations, whole=True, least=1, most=1024)
            check_number("max_new_tokens", max_new_tokens, whole=True, least=1, most=2**17)
            check_inputs("prompts", self.model, self.start, data)
            check_predicts_tokens(self.start)
            sampler = Sampler(
                self.model, self.start, data, generations, max_new_tokens, sampling(temperature, top_k, top_p)
            )
            if not isinstance(self.source, PromptSource):  # Only now is it known how long the rows must be.
                self.prepare(PromptSource(sampler))
            self._samplers[key] = sampler
        return self.draw(self._samplers[key], update.indices, draw)

    def save(self, folder: PathLike) -> None:
        """Write the adapter, the optimiser's state and the place in the data, atomically and with checksums.

        Args:
            folder: Where to write. An earlier save there is replaced.

        Example:
            >>> trainer.save("state")
        """
        trainer_files.save(self, folder)

    def load(self, folder: PathLike) -> None:
        """Go on from a save, to the same bits as an unbroken loop. Call it before `updates`.

        Args:
            folder: What `save` wrote, for the same model, starting adapter and settings.

        Example:
            >>> trainer.load("state")
        """
        trainer_files.load(self, folder)
