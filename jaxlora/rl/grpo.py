"""GRPO's updates: sample answers from the adapter as it is, score them, and pack them with their advantages."""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.batch import Batch
from jaxlora.core import programs
from jaxlora.core.policy import Policy
from jaxlora.core.prompts import PromptLoader, PromptSource
from jaxlora.data import Dataset, Update
from jaxlora.data.pack.update import with_blanks
from jaxlora.data.source import Order
from jaxlora.errors import InputError, TrainingError, logger
from jaxlora.inference.episode_rollouts import Episodes, EpisodeSampler
from jaxlora.inference.episodes import FAILURES, Exchange
from jaxlora.inference.rollouts import Rollout, Sampler
from jaxlora.inference.sampling import sampling
from jaxlora.inference.tools.toolbox import EnvironmentFault, toolbox_for
from jaxlora.kernels import default_device
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.models.model import Model
from jaxlora.objectives import GRPO
from jaxlora.parallel.group import Group
from jaxlora.rl.calls import Answered, Logs, TrainerState
from jaxlora.rl.groups import advantages, deviation, loss_shares
from jaxlora.rl.matching import reference_in
from jaxlora.rl.recorded import PLAYED_WITH
from jaxlora.rl.rewards import Rewards, check_references, read_rewards, report_unseen, reward_bytes

# A batch of scored answers: what `Rollout.arrays` gives, "stopped" [B, G], "rewards" [B, G, terms], and once they are
# known "old_logprob" and "starting_logprob" [B, G, N]. Between two updates on one batch, it is part of a checkpoint.
Scored = dict[str, np.ndarray]

EVALUATION_ROUND = 2**32 - 1  # Every evaluation has the same draws.


class Answers(NamedTuple):
    """An update that is ready to train on, with what a run records of its sampling."""

    update: Update
    figures: Mapping[str, float] = {}
    samples: Sequence[Mapping[str, Any]] = ()
    pending: Scored | None = None  # The batch, if the next update uses it again.


class RolloutSource(PromptSource):
    """Prompts with their rewards."""

    max_steps = 0  # The updates that the run is to make, which rewards are told.

    def __init__(self, settings: GRPO, model: Model, adapter: Any, data: Dataset) -> None:
        names = (name for source in data.sources for fields in source.store.fields for name in fields.others)
        fields, records = tuple(dict.fromkeys(names)), [data.fields(index) for index in range(len(data))]
        used = (format_of(adapter) or ChatFormat()).objective.get(PLAYED_WITH)
        if used and not (settings.tools or settings.environment):
            logger.warning("The adapter was trained with %.200r, and has no tools now (--tool, --environment).", used)
        self.toolbox = box = toolbox_for(
            settings.tools, settings.environment, settings.max_turns, settings.tool_timeout, settings.tool_threads
        )
        if settings.tools and not box:
            raise InputError("tools must hold functions, or name them as FILE.py:FUNCTION. A schema cannot be called.")
        offered = [*fields, *["environments"] * bool(box and box.has_environment)]
        terms = read_rewards(model, settings.reward, offered, box.rewards() if box else {})
        check_references(terms, records)
        report_unseen(terms, () if box and box.has_environment else records)
        self.settings, self.rewards = settings, Rewards(terms, model, data.tokenizer, fields, in_a_run=True)
        self.resident_bytes = reward_bytes([term.judge for term in terms], default_device())
        self.latest: dict[str, Any] | None = None  # The last batch that was trained on, for `score_again`.
        self._compiled_for: Group | None = None
        rules = sampling(settings.temperature, settings.top_k, settings.top_p)
        given = model, adapter, data, settings.generations, settings.max_new_tokens, rules, settings.sampled_at_once
        super().__init__(EpisodeSampler(box, *given) if box else Sampler(*given), settings.iterations)

    def loader_for(self, policy: Policy) -> PromptLoader:
        return self.loader(Order(policy.config.batch_size), policy.plan.layout(policy.config, policy.group.size))

    def compile_logprobs(self, policy: Policy, batches: Sequence[Batch]) -> None:
        for batch in batches:
            bare = policy.group.split(dataclasses.replace(batch, extras={}))
            traced = policy.placed.trace(programs.logprobs, self.settings.temperature, policy.placed_adapter, bare)
            traced.lower().compile()

    def answered(self, policy: Policy, prompts: Update, pending: Mapping[str, np.ndarray] | None) -> Answers:
        """The rows for an update of prompts. In all but a batch's first update, its answers are the `pending` ones."""
        (number, iteration), started, logs = divmod(prompts.step, self.iterations), time.perf_counter(), Logs()
        if iteration:
            batch, logged = dict(pending or {}), {}
            rollout = self.sampler.rollout(prompts.indices, batch)
        else:
            with _ending_the_run(policy, EnvironmentFault, "environment or tool"):
                is_first = self._compiled_for != policy.group
                rollout = policy.draw(self.sampler, prompts.indices, number, compile_all=is_first)
            batch, self._compiled_for = self._scored(policy, rollout, logs), policy.group
            logged, self.latest = _logged(logs, policy.group), self._as_json(policy, rollout, batch, logs)
        figures = self._figures(batch) | logged | {"sampling_seconds": time.perf_counter() - started}
        update = self._packed(policy, rollout, batch, is_first=not iteration)
        if not update.batches:  # The loss is not computed, and has these figures.
            figures |= dict.fromkeys(["clipped", "logprob_gap", *["kl"] * (self.settings.beta > 0)], 0.0)
        samples = [] if iteration else [self._sample(rollout, batch, logs)]
        return Answers(update, figures, samples, batch if iteration + 1 < self.iterations else None)

    def measure(self, policy: Policy) -> dict[str, float]:
        """The figures of one batch that holds every prompt once. Its loss is the mean reward, negated."""
        logs, size, parts = Logs(), policy.config.batch_size, []
        order = self.dataset.unweighted().order(0, 0, shuffle=False).tolist()
        for start in range(0, len(order), size):
            with _ending_the_run(policy, EnvironmentFault, "environment or tool"):
                rollout = policy.draw(self.sampler, order[start : start + size], EVALUATION_ROUND)
            parts.append(self._scored(policy, rollout, logs))
        batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        found = self._figures(batch) | _logged(logs, policy.group)
        return {"loss": -found["reward"], **found, "examples": len(self), "labels": int(batch["lengths"].sum())}

    def _scored(self, policy: Policy, rollout: Rollout, logs: Logs) -> Scored:
        """Only the first process calls the reward functions, except that each scores the environments that it has."""
        group, (device, model, _) = policy.group, policy.placed.copies(None)[0]
        groups, batch_size = self._groups(rollout), min(policy.config.batch_size, len(self))
        rewards = np.zeros((batch_size, self.settings.generations, len(self.rewards.terms)), np.float32)
        state = self._state(policy.steps_done, self.max_steps, batch_size)
        hosts = np.zeros(len(groups), int) if rollout.hosts is None else rollout.hosts
        own = [row for row, rank in enumerate(hosts) if group.devices[rank] in group.local]
        with group.together(), jax.default_device(device), _ending_the_run(policy, InputError, "reward"):
            if own or self.rewards.is_sharded:
                found = dataclasses.replace(self.rewards, model=model).of(groups, state, logs, chosen=own)
                rewards[: len(groups)] = found.reshape(len(groups), *rewards.shape[1:])
        if group.spans_processes:
            rewards = group.fetch_all(group.replicate(rewards))[hosts, np.arange(len(groups))]
        logs.rows = own
        stopped = np.array([[answer.finish_reason != "length" for answer in each.answers] for each in groups])
        return rollout.arrays() | {"stopped": stopped, "rewards": rewards[: len(groups)]}

    def _groups(self, rollout: Rollout) -> list[Answered]:
        if isinstance(rollout, Episodes):
            return list(map(self._played, rollout.indices, rollout.exchanges))
        pairs = zip(rollout.indices, rollout, strict=True)
        return [Answered(self.dataset.fields(n), [each.answer for each in group if each.answer]) for n, group in pairs]

    def _played(self, index: int, exchanges: Sequence[Exchange]) -> Answered:
        group = Answered(self.dataset.fields(index), [each.answer() for each in exchanges])
        if not (self.toolbox and self.toolbox.has_environment):
            return group
        return Answered(*group[:2], [each.observation for each in exchanges], [each.environment for each in exchanges])

    def _packed(self, policy: Policy, rollout: Rollout, batch: Scored, *, is_first: bool) -> Update:
        """In a batch's first update, `batch` gains the log-probabilities that the later ones need."""
        settings, own = self.settings, self._advantages(batch)
        lengths = rollout.lengths * (batch["stopped"] | (not settings.mask_truncated))
        trained = lengths * ((own != 0) | (settings.beta > 0))  # An answer with no gradient is in no row.
        update = policy.pack(rollout, keep=trained)
        needed = {"starting_logprob": settings.beta > 0, "old_logprob": settings.iterations > 1}
        for name in filter(needed.get, needed) if is_first else ():
            batch[name] = np.zeros_like(batch["logprobs"])
            found = policy.logprobs(update, reference=name == "starting_logprob", temperature=settings.temperature)
            for number, values in found.items():
                batch[name].reshape(lengths.size, -1)[number, : len(values)] = values
        tables = {"sampled_logprob": batch["logprobs"]} | {name: batch[name] for name in needed if name in batch}
        update = update.with_extras(
            advantage=own.ravel(),
            loss_share=loss_shares(lengths, settings.loss, settings.max_new_tokens).ravel(),
            token_share=1 / max(lengths.sum(), 1),
            trained_share=1 / max(trained.sum(), 1),
            is_on_policy=is_first,
            **{
                name: [row[:n] for row, n in zip(x.reshape(trained.size, -1), trained.flat, strict=True)]
                for name, x in tables.items()
            },
        )
        tokens = sum(len(each.tokens) for group in rollout for each in group)
        batches = [with_blanks(each, settings.added_extras) for each in update.batches]
        return dataclasses.replace(update, tokens=tokens, batches=batches)

    def _as_json(self, policy: Policy, rollout: Rollout, batch: Scored, logs: Logs) -> dict[str, Any]:
        groups = zip(batch["tokens"], batch["lengths"], strict=True)
        columns = zip(self.rewards.terms, np.moveaxis(batch["rewards"], -1, 0), strict=True)
        found: dict[str, Any] = {
            "indices": list(rollout.indices),
            "tokens": [[row[:length].tolist() for row, length in zip(*group, strict=True)] for group in groups],
            "step": policy.steps_done,
            "max_steps": self.max_steps,
            "batch_size": min(policy.config.batch_size, len(self)),
            "rewards": {term.name: _listed(each) for term, each in columns if not term.uses_model},
        }
        if isinstance(rollout, Episodes):
            found["exchanges"] = [[each.as_json() | {"prompt": []} for each in own] for own in rollout.exchanges]
            found["rewards"] = {name: x for name, x in found["rewards"].items() if name not in logs.readers}
        return found

    def score_again(self, saved: Mapping[str, Any]) -> dict[str, list[float | None]]:
        """What the reward functions now give for the answers of a `latest`, with the arguments that they had then."""
        groups = [
            self._played(index, [Exchange(**each) for each in own])
            if "exchanges" in saved
            else Answered(self.dataset.fields(index), [self.sampler.answer(index, ids) for ids in own])
            for index, own in zip(saved["indices"], saved.get("exchanges", saved["tokens"]), strict=True)
        ]
        terms = [term for term in self.rewards.terms if "exchanges" not in saved or term.name in saved["rewards"]]
        state = self._state(saved["step"], saved["max_steps"], saved["batch_size"])
        found = dataclasses.replace(self.rewards, terms=tuple(terms)).of_functions(groups, state)
        return {name: _listed(np.array(values, np.float32)) for name, values in found.items()}

    def _state(self, step: int, max_steps: int, batch_size: int) -> TrainerState:
        steps = self.steps_per_epoch(batch_size)
        max_steps = max_steps or steps  # `evaluate` makes no run.
        return TrainerState(step, max_steps, step / steps, -(-max_steps // steps))

    def _advantages(self, batch: Scored) -> np.ndarray:
        totals, settings = self.rewards.group_totals(batch["rewards"]), self.settings
        return advantages(totals, settings.scale_rewards, leave_one_out=settings.leave_one_out)

    def _figures(self, batch: Scored) -> dict[str, float]:
        totals, lengths = self.rewards.group_totals(batch["rewards"]), batch["lengths"]
        found = {"reward": _mean(totals), "reward_std": _mean(deviation(totals))}
        for term, each in zip(self.rewards.terms, np.moveaxis(batch["rewards"], -1, 0), strict=True):
            found |= {f"rewards/{term.name}": _mean(each), f"rewards/{term.name}/std": _mean(deviation(each))}
        found |= {"flat_groups": _mean(deviation(totals) == 0), "answer_length": _mean(lengths)}
        if "counts" in batch:
            turns, calls, *failed = batch["counts"].sum((0, 1)).tolist()
            found |= {"turns": turns / lengths.size, "tools/call_frequency": calls / lengths.size}
            found["tools/failure_frequency"] = sum(failed) / max(calls, 1)
            found |= {f"tools/{kind}": count for kind, count in zip(FAILURES, failed, strict=True)}
        return found | {"truncated": _mean(~batch["stopped"]), "entropy": _mean(batch["entropy"]) / _mean(lengths)}

    def _sample(self, rollout: Rollout, batch: Scored, logs: Logs) -> dict[str, Any]:
        """The group whose rewards differ most."""
        totals = self.rewards.group_totals(batch["rewards"])
        row = int(deviation(totals).argmax())
        group = self._groups(rollout)[row]
        answers: list[dict[str, Any]] = [
            {"text": str(each.token_ids if each.text is None else each.text), "finish_reason": each.finish_reason}
            | {"reward": None if np.isnan(reward) else float(reward), "advantage": float(advantage)}
            for each, reward, advantage in zip(group.answers, totals[row], self._advantages(batch)[row], strict=True)
        ]
        names = [term.name for term in self.rewards.terms]
        for number, answer in enumerate(answers):
            answer["rewards"] = dict(zip(names, _listed(batch["rewards"][row, number]), strict=True))
            known = {"reasoning": group.answers[number].reasoning, "messages": group.answers[number].messages}
            known["observation"] = group.observations[number] if group.observations else None
            place = logs.rows.index(row) * len(answers) + number if row in logs.rows else None
            answer |= {name: x for name, x in (known | {"extra": place is not None and logs.extra(place)}).items() if x}
        reference = reference_in(group.fields.others)
        return {"prompt": group.fields.prompt, "answers": answers} | (
            {} if reference is None else {"reference": reference}
        )


@contextlib.contextmanager
def _ending_the_run(policy: Policy, kind: type[InputError], culprit: str) -> Iterator[None]:
    """After the first update, such an error leaves a checkpoint to go on from."""
    try:
        yield
    except kind as error:
        if not policy.steps_done:
            raise
        raise TrainingError(
            f"{error} Training stopped after step {policy.steps_done}. If the cause has passed, run it again. "
            f"To go on with a corrected {culprit}, branch from this run (branch_from, --branch-from).",
            recoverable=True,
        ) from error.__cause__


def _logged(logs: Logs, group: Group) -> dict[str, float]:
    """The rewards' own metrics. Only the first process has called them, and any may be the one to go by."""
    if not group.spans_processes:
        return logs.means()
    written = np.frombuffer(json.dumps(logs.means()).encode().ljust(Logs.BYTES), np.uint8)
    return json.loads(group.fetch_all(group.replicate(written))[0].tobytes())


def _listed(rewards: np.ndarray) -> list[float | None]:
    return [None if math.isnan(each) else each for each in rewards.ravel().tolist()]


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)].astype(np.float64)
    return math.fsum(known) / known.size if known.size else math.nan
