"""GRPO's updates: sample answers from the adapter as it is, score them, and lay them out in rows."""

import copy
import dataclasses
import functools
import json
import math
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlora.batch import Layout
from jaxlora.data import Dataset, Update
from jaxlora.data.pack.row_lengths import GRAIN, round_up
from jaxlora.data.source import Order, Policy, Source
from jaxlora.data.trained_format import trained_format
from jaxlora.errors import InputError, TrainingError
from jaxlora.inference.answers import Transcript
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.sampling import sampling
from jaxlora.lora.adapter import vocabulary_of
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.models.model import Model
from jaxlora.objectives.rollout_rows import RolloutBatch, RolloutRows, label_places, with_answers
from jaxlora.parallel.group import Group
from jaxlora.rl.advantages import advantages, deviation, loss_shares
from jaxlora.rl.calls import Answered, Logs, TrainerState
from jaxlora.rl.rewards import Rewards, check_references, read_rewards, report_unseen
from jaxlora.rl.rollouts import Rollout, Sampler

if TYPE_CHECKING:
    from jaxlora.objectives.grpo import GRPO

# A batch of scored answers: the fields of `Rollout`, "stopped" [B, G], "rewards" [B, G, terms], and once they are
# known "old_logprob" and "starting_logprob" [B, G, N]. Between two updates on one batch, it is part of a checkpoint.
Held = dict[str, np.ndarray]

_EVALUATION_ROUND = 2**32 - 1  # Every evaluation has the same draws.
_LONGEST_USUAL_ROW = 4  # In a device's usual rows.


class RolloutLoader:
    """The prompts of each batch, and rows for their answers."""

    def __init__(self, source: "RolloutSource", order: Order, layout: Layout) -> None:
        self.source, self.order, settings = source, order, source.settings
        self.batch_size, self.batches_per_epoch = (
            min(order.batch_size, len(source)),
            -(-len(source) // order.batch_size),
        )
        self.steps_per_epoch = source.steps_per_epoch(order.batch_size)
        shares = can_share_prefixes(source.model, source.longest)
        layout = dataclasses.replace(layout, share_prefixes=shares)
        self.rows = RolloutRows(
            source.sampler.prompt_lengths, settings.generations, settings.max_new_tokens, layout, self.batch_size
        )
        self.row_lengths = self.rows.row_lengths
        self._order = functools.lru_cache(1)(functools.partial(source.data.order, order.seed, shuffle=order.shuffle))

    def indices(self, number: int) -> list[int]:
        epoch, place = divmod(number, self.batches_per_epoch)
        return self._order(epoch)[place * self.batch_size : (place + 1) * self.batch_size].tolist()

    def update(self, step: int) -> Update:
        """For planning: the rows that the step would have if every answer ran to its limit."""
        settings = self.source.settings
        prompts = [self.source.data[index].tokens[0] for index in self.indices(step // settings.iterations)]
        size = (len(prompts), settings.generations, settings.max_new_tokens)
        tokens = np.broadcast_to(np.arange(size[1])[:, None], size)
        update, answers = self.rows.pack(step, prompts, tokens, np.full(size[:2], size[2]))
        return dataclasses.replace(update, batches=[with_answers(batch, answers, {}, {}) for batch in update.batches])

    def largest_batch(self) -> RolloutBatch:
        return self.rows.empty(self.row_lengths[-1])


class RolloutSource(Source):
    shortest_rows = (512, 128)

    def __init__(self, settings: "GRPO", model: Model, adapter: Any, data: Dataset) -> None:
        self.settings, self.model, self.data, self.fingerprint = settings, model, data, data.fingerprint
        names = (name for source in data.sources for fields in source.store.fields for name in fields.others)
        fields = tuple(dict.fromkeys(names))
        terms = read_rewards(model, settings.reward, fields)
        records = [data.fields(index) for index in range(len(data))]
        check_references(terms, records)
        report_unseen(terms, records)
        self.latest: dict[str, Any] | None = None  # The last batch that was trained on, for `score_again`.
        self.rewards = Rewards(terms, model, data.tokenizer, fields, in_a_run=True)
        self._format = trained_format(data) or format_of(adapter) or ChatFormat()
        stop_ids = [*self._format.stop_token_ids, *(format_of(adapter) or ChatFormat()).stop_token_ids]
        self.sampler = Sampler(
            model,
            settings.generations,
            settings.max_new_tokens,
            settings.sampled_at_once,
            sampling(settings.temperature, settings.top_k, settings.top_p),
            np.isin(np.arange(vocabulary_of(model, adapter)), stop_ids),
            data.each("longest"),
            self._transcript if self._format.stop_strings and data.tokenizer else None,
        )
        self.slots = data.each("longest") + settings.generations * settings.max_new_tokens
        self.longest = data.longest + settings.max_new_tokens

    def __len__(self) -> int:
        return len(self.data)

    def steps_per_epoch(self, batch_size: int) -> int:
        return super().steps_per_epoch(batch_size) * self.settings.iterations

    def usual_row_length(self, device_row_length: int, batch_size: int, *, reproducible: bool) -> int:
        """Room for a whole group, or for several small ones."""
        assert self.slots is not None
        group = int(self.slots.max())
        several = min(batch_size * group, device_row_length)
        return round_up(min(max(group, several), _LONGEST_USUAL_ROW * device_row_length), GRAIN)

    def working_bytes(self, batch_size: int, group: Group, *, reproducible: bool) -> int:
        shapes, _ = self.sampler.shapes(min(batch_size, len(self)), group, reproducible=reproducible)
        logits = 4 * shapes.rows * len(self.sampler.stops)
        return self.sampler.cache_bytes(shapes) + 4 * logits

    def loader(self, order: Order, layout: Layout) -> RolloutLoader:
        return RolloutLoader(self, order, layout)

    def for_evaluation(self, batch_size: int) -> tuple[Source, Order]:
        other = copy.copy(self)
        other.data = self.data.unweighted()
        return other, Order(batch_size)

    def measure(self, loader: Any, policy: Policy) -> dict[str, float]:
        """The figures of one batch that holds every prompt. Its loss is the mean reward, negated."""
        logs = Logs()
        parts = [self._scored(loader, policy, n, _EVALUATION_ROUND, logs) for n in range(loader.batches_per_epoch)]
        found = self._figures({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        found |= _logged(logs, policy.group)
        return {
            "loss": -found["reward"],
            **found,
            "examples": len(self),
            "labels": sum(int(part["lengths"].sum()) for part in parts),
        }

    def updates(
        self, loader: Any, steps: Iterable[int], policy: Policy, held: Mapping[str, np.ndarray] | None = None
    ) -> Generator[Update, None, None]:
        settings, batch = self.settings, dict(held or {})
        for count, step in enumerate(steps):
            (number, iteration), started = divmod(step, settings.iterations), time.perf_counter()
            if not count:
                policy.compile([loader.rows.empty(n) for n in loader.row_lengths], values=settings.compares_passes)
            logged, logs = {}, Logs()
            if not iteration:
                batch = self._scored(loader, policy, number, number, logs, compile_all=count < settings.iterations)
                logged, self.latest = _logged(logs, policy.group), self._as_json(loader, number, policy.step, batch)
            figures = self._figures(batch) | logged | {"sampling_seconds": time.perf_counter() - started}
            update = self._rows(loader, policy, step, batch)
            sample = None if iteration else self._sample(loader.indices(number), batch, logs)
            is_needed = iteration + 1 < settings.iterations
            yield dataclasses.replace(update, metrics=figures, sample=sample, held=dict(batch) if is_needed else None)

    def _as_json(self, loader: RolloutLoader, number: int, step: int, batch: Held) -> dict[str, Any]:
        groups = zip(batch["tokens"], batch["lengths"], strict=True)
        columns = zip(self.rewards.terms, np.moveaxis(batch["rewards"], -1, 0), strict=True)
        return {
            "indices": loader.indices(number),
            "tokens": [[row[:length].tolist() for row, length in zip(*group, strict=True)] for group in groups],
            "step": step,
            "max_steps": self.max_steps,
            "batch_size": loader.batch_size,
            "rewards": {term.name: _listed(each) for term, each in columns if not term.uses_model},
        }

    def score_again(self, saved: Mapping[str, Any]) -> dict[str, list[float | None]]:
        """What the reward functions now give for the answers of a `latest`, with the arguments that they had then."""
        groups = [
            self._answered(index, answers, [len(each) for each in answers])
            for index, answers in zip(saved["indices"], saved["tokens"], strict=True)
        ]
        found = self.rewards.of_functions(groups, self._state(saved["step"], saved["max_steps"], saved["batch_size"]))
        return {name: _listed(np.array(values, np.float32)) for name, values in found.items()}

    def _state(self, step: int, max_steps: int, batch_size: int) -> TrainerState:
        steps = self.steps_per_epoch(batch_size)
        max_steps = max_steps or steps  # `evaluate` makes no run.
        return TrainerState(step, max_steps, step / steps, -(-max_steps // steps))

    def _transcript(self, prompt: Sequence[int]) -> Transcript:
        tokenizer, own = self.data.tokenizer, self._format
        hidden = tokenizer.special_ids.difference(own.answer_token_ids) if tokenizer else None
        return Transcript(
            tokenizer, prompt, self.settings.max_new_tokens, own.stop_strings if tokenizer else (), hidden
        )

    def _answered(self, index: int, tokens: Iterable[Any], lengths: Iterable[int]) -> Answered:
        prompt, answers = self.data[index].tokens[0].tolist(), []
        for row, length in zip(tokens, lengths, strict=True):
            transcript, ids = self._transcript(prompt), list(map(int, row[:length]))
            has_stop_token = bool(self.sampler.stops[ids[-1]])
            transcript.add(ids[: len(ids) - has_stop_token])
            reason = "stop" if has_stop_token or transcript.stopped else "length"
            answers.append(dataclasses.replace(transcript.answer(), finish_reason=reason, token_ids=ids))
        return Answered(self.data.fields(index), answers)

    def _scored(
        self, loader: RolloutLoader, policy: Policy, number: int, round_: int, logs: Logs, compile_all: bool = False
    ) -> Held:
        """Sample and score the answers of batch `number`. Only the first process calls the reward functions."""
        group, indices, (device, model) = policy.group, loader.indices(number), policy.local_models()[0]
        prompts = [(index, self.data[index].tokens[0].tolist()) for index in indices]
        options = {"reproducible": loader.rows.layout.fixed_rows, "compile_all": compile_all}
        rollout = self.sampler.sample(policy, prompts, (loader.order.seed, round_), loader.batch_size, **options)
        groups = list(map(self._answered, indices, rollout.tokens, rollout.lengths))
        rewards = np.zeros((loader.batch_size, self.settings.generations, len(self.rewards.terms)), np.float32)
        state = self._state(policy.step, self.max_steps, loader.batch_size)
        with group.together(), jax.default_device(device):
            try:
                if group.leads or self.model.mesh is not None:
                    found = dataclasses.replace(self.rewards, model=model).of(
                        groups, state, logs, only_models=not group.leads
                    )
                    rewards[: len(groups)] = found.reshape(len(groups), *rewards.shape[1:])
            except InputError as error:
                if not policy.step:
                    raise
                raise TrainingError(
                    f"{error} Training stopped after step {policy.step}. If the cause has passed, run it again. To go "
                    "on with a corrected reward, branch from this run (branch_from, --branch-from).",
                    recoverable=True,
                ) from error.__cause__
        if group.spans_processes:
            rewards = group.fetch_all(group.replicate(rewards))[0]
        stopped = np.array([[answer.finish_reason == "stop" for answer in each.answers] for each in groups])
        return rollout._asdict() | {"stopped": stopped, "rewards": rewards[: len(groups)]}

    def _advantages(self, batch: Held) -> np.ndarray:
        totals, settings = self.rewards.group_totals(batch["rewards"]), self.settings
        return advantages(totals, settings.scale_rewards, leave_one_out=settings.leave_one_out)

    def _rows(self, loader: RolloutLoader, policy: Policy, step: int, batch: Held) -> Update:
        """The rows of an update. In a batch's first, `batch` gains the log-probabilities that later ones need."""
        settings, rollout = self.settings, Rollout(*(batch[name] for name in Rollout._fields))
        number, iteration = divmod(step, settings.iterations)
        lengths, own = rollout.lengths * (batch["stopped"] | (not settings.mask_truncated)), self._advantages(batch)
        trained = lengths * ((own != 0) | (settings.beta > 0))
        prompts = [self.data[index].tokens[0] for index in loader.indices(number)]
        update, answers = loader.rows.pack(step, prompts, rollout.tokens, trained)

        def logprobs(adapter: Any) -> np.ndarray:
            table, bare = (
                np.zeros_like(rollout.logprobs),
                [with_answers(each, answers, {}, {}) for each in update.batches],
            )
            for each, values in zip(bare, policy.values(bare, adapter), strict=True):
                real, answer, place = label_places(each, answers)
                table.reshape(lengths.size, -1)[answer, place] = values[real]
            return table

        if not iteration and settings.beta:
            batch["starting_logprob"] = logprobs(None)
        if not iteration and settings.iterations > 1:
            batch["old_logprob"] = logprobs(policy.adapter())
        tables: Held = {name: batch[name] for name in ("starting_logprob", "old_logprob") if name in batch}
        tables |= {"sampled_logprob": rollout.logprobs, "advantage": own[..., None]}
        tables["loss_share"] = loss_shares(lengths, settings.loss, settings.max_new_tokens)[..., None]
        tables = {
            name: np.broadcast_to(x, rollout.tokens.shape).reshape(lengths.size, -1) for name, x in tables.items()
        }
        by_row = {"token_share": 1 / max(lengths.sum(), 1), "trained_share": 1 / max(trained.sum(), 1)}
        batches = [
            with_answers(each, answers, tables, by_row | {"is_on_policy": not iteration}) for each in update.batches
        ]
        tokens = int(rollout.lengths.sum()) + settings.generations * sum(map(len, prompts))
        return dataclasses.replace(update, examples=len(prompts), tokens=tokens, batches=batches)

    def _figures(self, batch: Held) -> dict[str, float]:
        totals, lengths = self.rewards.group_totals(batch["rewards"]), batch["lengths"]
        found = {"reward": _mean(totals), "reward_std": _mean(deviation(totals))}
        for term, each in zip(self.rewards.terms, np.moveaxis(batch["rewards"], -1, 0), strict=True):
            found |= {f"rewards/{term.name}": _mean(each), f"rewards/{term.name}/std": _mean(deviation(each))}
        found |= {"flat_groups": _mean(deviation(totals) == 0), "answer_length": _mean(lengths)}
        return found | {"truncated": _mean(~batch["stopped"]), "entropy": _mean(batch["entropy"]) / _mean(lengths)}

    def _sample(self, indices: list[int], batch: Held, logs: Logs) -> dict[str, Any]:
        """The group whose rewards differ most."""
        totals = self.rewards.group_totals(batch["rewards"])
        row = int(deviation(totals).argmax())
        group = self._answered(indices[row], batch["tokens"][row], batch["lengths"][row])
        answers: list[dict[str, Any]] = [
            {"text": str(each.token_ids if each.text is None else each.text), "finish_reason": each.finish_reason}
            | {"reward": None if np.isnan(reward) else float(reward), "advantage": float(advantage)}
            for each, reward, advantage in zip(group.answers, totals[row], self._advantages(batch)[row], strict=True)
        ]
        for number, answer in enumerate(answers):
            if (reasoning := group.answers[number].reasoning) is not None:
                answer["reasoning"] = reasoning
            if extra := logs.extra(row * len(answers) + number):
                answer["extra"] = extra
        return {"prompt": group.fields.prompt, "answers": answers}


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
