"""`Trainer`: the adapter and the optimiser's state on the devices, and one update of them."""

import contextlib
import dataclasses
import math
from collections.abc import Generator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxlora.config import LOOP_SETTINGS, TrainConfig, checked_config, total_steps
from jaxlora.core import trainer_files
from jaxlora.core.inputs import check_trainable, devices_for
from jaxlora.core.learning import Learning
from jaxlora.core.optimizer import default_rate
from jaxlora.core.prompts import PromptSource
from jaxlora.core.step import Learner, Stats, Sums, mean_metrics
from jaxlora.data import Update
from jaxlora.errors import InputError, check_number, logger
from jaxlora.inference import Rollout
from jaxlora.inference.checks import check_inputs
from jaxlora.inference.episode_rollouts import EpisodeSampler
from jaxlora.inference.rollouts import Sampler
from jaxlora.inference.sampling import sampling
from jaxlora.inference.tools.toolbox import toolbox_for
from jaxlora.lora.chat_format import with_format
from jaxlora.models.decoder import check_predicts_tokens
from jaxlora.parallel.startup import fix_cpu_threads
from jaxlora.storage.files import PathLike


class Trainer(Learning):
    """Your own training loop, with the devices, memory plan, packing and optimiser that `train` uses.

    `adapter` is the one trained so far, and `steps_done` counts the calls of `step`.

    Each data set has its own place, which moves on when one of its updates is trained on. The schedule is as long as
    the first data's `epochs`, so set `steps` if your loop makes more steps than that. In a job of several processes,
    each must give `step` the same update.

    The trainer recomputes more if a step would not fit in memory. If it has its `objective` from the start, it can also
    choose shorter rows.

    Args:
        model: From `load_model`. With your own objective, it may be any pytree or NNX module.
        adapter: The adapter to start from, which is also the reference policy. It is not changed.
        config: As for `train`. The settings for evaluating, saving and reporting are left to your loop. The default
            learning rate is that of `objective`, or else that of the first step's.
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
        self._latest: tuple[str, int] | None = None  # The origin of the last update that was handed out or answered.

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
        source, positions, most = self.prepare(data), self.positions, self.config.steps or math.inf
        name, end = source.fingerprint, total_steps(self.config, source.steps_per_epoch(self.config.batch_size))
        if self.has_stepped and (positions.get(name, 0) >= end or self.steps_done >= most):
            raise InputError(
                f"All {end} updates that the config asks for have been made. For more, raise epochs or steps."
            )
        loader = self.work_for(source).loader(self.plans[name])

        def each() -> Generator[Update, None, None]:
            with contextlib.closing(source.updates(loader, range(positions.get(name, 0), end))) as updates:
                for update in updates:
                    if positions is not self.positions:
                        raise InputError("The trainer has been loaded since updates was called. Call load first.")
                    if self.steps_done >= most:
                        return
                    self._latest = name, update.step
                    yield dataclasses.replace(update, origin=self._latest)

        return each()

    def step(self, update: Update, objective: Any = None) -> Stats:
        """Change the adapter once. An update that is not finite is skipped, but still counts in the schedule.

        Args:
            update: From `updates` or `pack`.
            objective: As for `train`. By default, the trainer's own, or else the one that the data was read for.

        Returns:
            The update's `loss`, `grad_norm` and `metrics`, whether it `stepped` or was `skipped`, and its
            `learning_rate`, as NumPy values.

        Example:
            >>> stats = trainer.step(update, jl.objectives.SFT())
        """
        origin = self._take_up_data_of(self.checked(update))
        objective = self.objective_for(update, objective)
        if not self.steps_done and self.objective is None:  # The first step's objective gives the default rate.
            self.config = self.given_config.with_default_rate(default_rate(objective, self.rule.optimizer.custom))
            self.set_schedule(self.steps_per_epoch)
        # First come the passes without gradients: the reference policy's values, and any extras of the objective's.
        update = self.with_references(update, objective, self.reference_table(objective, update))
        update = self.with_extras(update, objective)
        self.check_memory(update, objective)

        # Each device differentiates its rows of each micro-batch. The gradients, the loss's total and its weight (such
        # as the number of labels) are summed over the micro-batches, and then over the devices.
        def sum_gradients(learner: Learner) -> tuple[Sums, float]:
            seed, method = self.config.seed, self.config.all_reduce
            return self.placed.sum_gradients(
                self.differentiated(objective), learner, update.batches, seed=seed, method=method
            )

        (sums, seconds), scale = sum_gradients(self.learner), self.learner.scale
        while scale is not None:  # In float16, it is done again at a lower loss scale while the gradients overflow.
            scale, overflowed = self.placed.back_off(self.rule, scale, sums, step=self.steps_done + 1)
            if not overflowed:
                break
            del sums  # The plan has no room for it beside the next.
            sums, seconds = sum_gradients(dataclasses.replace(self.learner, scale=scale))

        # The rule divides by the weight, clips and takes AdamW's step. Only now is the old state overwritten.
        metrics = mean_metrics(self.group.fetch(sums.loss))
        self.learner, stats = self.placed.apply(self.rule, self.learner, sums, scale)
        self.steps_done, self.has_stepped = self.steps_done + 1, True
        if origin is not None:
            self.positions[origin[0]] = origin[1] + 1
        stats = self.group.fetch(stats)
        if np.all(stats.skipped):
            logger.warning("Step %d was skipped: it was not finite, or had nothing to learn from.", self.steps_done)
        return dataclasses.replace(stats, metrics=metrics | stats.metrics, sync_seconds=seconds)

    def _take_up_data_of(self, update: Update) -> tuple[str, int] | None:
        """Returns the update's data and step. Trajectories of your own count as answers to the latest update."""
        origin = update.origin or (self._latest if update.data is None else None)
        if origin is not None and origin[0] in self.sources:
            self.take_up(origin[0])
        elif update.data is not None:
            self.take_up((self.sources.get(update.data.fingerprint) or self.prepare(update.data)).fingerprint)
        if self.config.needs_length and self.steps_done >= (self.steps or 0):
            raise InputError("The schedule must know how many steps the loop makes. Set steps in the TrainConfig.")
        return origin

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
        tools: Any = (),
        environment: Any = None,
        max_turns: int | None = None,
    ) -> Rollout:
        """Answer an update's prompts with the adapter as it is, on every device.

        Args:
            update: From `updates`, of data that was read with `objective="grpo"`.
            generations: How many answers to sample for each prompt.
            max_new_tokens, temperature, top_k, top_p: As for `generate`.
            draw: With the config's seed, this number sets the random draws. By default it is the update's step, so
                give another for a second, different set of answers.
            tools, environment, max_turns: As for `GRPO`. Only the tokens that the model drew are `sampled`.

        Returns:
            A list with a group of trajectories for each prompt, for `pack`.

        Example:
            >>> rollout = trainer.sample(update, generations=4, max_new_tokens=32)
            >>> texts = [[each.answer.text for each in group] for group in rollout]
        """
        if not isinstance(update, Update) or getattr(data := update.data, "kind", None) != "prompts":
            raise InputError("sample takes an update of prompts. Read them with load_data(..., objective='grpo').")
        check_number("draw", draw := update.step if draw is None else draw, whole=True, least=0, below=2**32)
        listed = tools if isinstance(tools, list | tuple) else [tools]
        named = environment.items() if isinstance(environment, Mapping) else [environment]
        key: Any = data.fingerprint, generations, max_new_tokens, temperature, top_k, top_p, max_turns, *named
        if (key := (*key, *(each if callable(each) else str(each) for each in listed))) not in self._samplers:
            check_number("generations", generations, whole=True, least=1, most=1024)
            check_number("max_new_tokens", max_new_tokens, whole=True, least=1, most=2**17)
            check_inputs("prompts", self.model, self.start, data)
            check_predicts_tokens(self.start)
            given = self.model, self.start, data, generations, max_new_tokens, sampling(temperature, top_k, top_p)
            if (toolbox := toolbox_for(tools, environment, max_turns)) is None and tools:
                raise InputError("tools must hold functions, or name them as FILE.py:FUNCTION.")
            sampler = EpisodeSampler(toolbox, *given) if toolbox else Sampler(*given)
            if not isinstance(
                self.sources.get(data.fingerprint), PromptSource
            ):  # Only now is it known how long the rows must be.
                self.prepare(PromptSource(sampler))
            self._samplers[key] = sampler
        rollout = self.draw(self._samplers[key], update.indices, draw)
        rollout.origin = self._latest = update.origin
        return rollout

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
            folder: What `save` wrote, for the same model, settings and teacher. It also holds the starting adapter.

        Example:
            >>> trainer.load("state")
        """
        trainer_files.load(self, folder)
