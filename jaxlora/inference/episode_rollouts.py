"""Sampling groups of episodes to learn from: answers of several turns, with tools or an environment."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxlora.errors import InputError
from jaxlora.inference.checks import check_readable
from jaxlora.inference.decode_loop import Rules
from jaxlora.inference.decoding import Shapes, most_tokens
from jaxlora.inference.episodes import Episode, Exchange, prompt_ids, reset_all
from jaxlora.inference.rollouts import Draws, Rollout, Sampler, bind_placed
from jaxlora.inference.tools.running import Runner
from jaxlora.inference.tools.toolbox import Toolbox
from jaxlora.inference.trajectory import Trajectory
from jaxlora.inference.turns import TurnDecoder, first_decides, from_all
from jaxlora.models.cache import round_up
from jaxlora.models.model import Model
from jaxlora.models.serving import lay_out
from jaxlora.parallel.group import Group


class Episodes(Rollout):
    """A rollout of `exchanges` [prompts][generations]. Its `draws` hold only the sampled tokens."""

    def __init__(self, sampler: Sampler, indices: Sequence[int], exchanges: Sequence[Sequence[Exchange]]) -> None:
        size = len(indices), sampler.generations, sampler.max_new_tokens
        self.sampler, self.indices, self.exchanges, self.draws = sampler, indices, exchanges, Draws.empty(*size)
        self.lengths = self.draws.lengths
        for row, (index, group) in enumerate(zip(indices, exchanges, strict=True)):
            fields, extras = sampler.data.fields(index).others, sampler.data[index].extras
            self.append([])
            for column, each in enumerate(group):
                place, count = (row, column), len(each.logprobs)
                self.draws.tokens[place][:count] = np.compress(each.sampled, each.tokens)
                self.draws.logprobs[place][:count] = each.logprobs
                self.draws.lengths[place], self.draws.entropy[place] = count, each.entropy
                own = Trajectory(
                    np.array(each.prompt + each.tokens),
                    np.array([False] * len(each.prompt) + each.sampled),
                    self.draws.logprobs[place][:count],
                    each.answer(),
                    fields,
                    {name: values[0] for name, values in extras.items()},
                    each.environment,
                )
                self[-1].append(own)

    def arrays(self) -> dict[str, np.ndarray]:
        written = json.dumps([[each.as_json() for each in group] for group in self.exchanges])
        counts = np.array([[each.counts() for each in group] for group in self.exchanges], np.int32)
        return super().arrays() | {"counts": counts, "exchanges": np.frombuffer(written.encode(), np.uint8)}


class EpisodeSampler(Sampler):
    """A `Sampler` whose `max_new_tokens` also counts the tokens between the turns, as in TRL."""

    def __init__(self, toolbox: Toolbox, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.toolbox, self.prompt_lengths = toolbox, self.prompt_lengths.copy()
        # The tools' schemas make alike prompts longer by the same amount. Observations are not known ahead.
        added: dict[Any, int] = {}
        for index in range(len(self.data)):
            episode = self._episode(index, 0)
            if (joiner := episode.joiner) not in added:
                added[joiner] = len(self._prompt(index, episode, "")) - self.prompt_lengths[index]
            self.prompt_lengths[index] += added[joiner]
        ends = [each.call_end for each in added if each.call_end is not None]
        self.stops = self.stops | np.isin(np.arange(len(self.stops)), ends)

    def _episode(self, index: int, number: int) -> Episode:
        fields, tokenizer = self.data.fields(index), self.data.tokenizer
        try:
            if tokenizer is None or not isinstance(fields.context.get("prompt"), list):
                raise InputError(
                    "Tools and environments need a conversation, and this prompt is plain text or token ids. Give it "
                    "as messages, or pass chat=True (--chat)."
                )
            name, variables = self.toolbox.name_in(fields.others), fields.context["chat_template_kwargs"] or {}
            joiner = self.toolbox.joiner(tokenizer, name, variables)
        except InputError as error:
            raise InputError(f"{fields.where}: {error}") from error
        return Episode(index * self.generations + number, self.toolbox, self.toolbox.kits[name], joiner)

    def _prompt(self, index: int, episode: Episode, observation: str) -> list[int]:
        context = self.data.fields(index).context
        prompt = {name: context[name] for name in ("prompt", "images")} if "images" in context else context["prompt"]
        return prompt_ids(episode.joiner, prompt, observation, context["tools"])

    def rollout(self, indices: Sequence[int], arrays: Mapping[str, np.ndarray]) -> Rollout:
        groups = json.loads(arrays["exchanges"].tobytes())
        return Episodes(self, indices, [[Exchange(**each) for each in group] for group in groups])

    def sample(
        self,
        group: Group,
        places: Sequence[tuple[Any, Model, Any]],
        indices: Sequence[int],
        key: tuple[int, int],
        batch_size: int,
        beat: Callable[[], None],
        *,
        reproducible: bool,
        compile_all: bool,
    ) -> Rollout:
        """A process runs the tools of its own devices' prompts. With a sharded base, the first runs them all."""
        together, is_sharded = self.shapes(batch_size, group, reproducible=reproducible)[1], self.model.mesh is not None
        owners = np.arange(len(indices)) // together % (1 if is_sharded else group.size)
        hosted = [row for row, rank in enumerate(owners) if group.devices[rank] in group.local]
        rows = range(len(indices)) if is_sharded else hosted
        episodes = {row: [self._episode(indices[row], n) for n in range(self.generations)] for row in rows}
        rules = Rules(self.sampling, self.stops, np.uint32(key[0]), np.uint32(key[1]))
        runner = Runner(self.toolbox.threads, beat)
        holders = group if is_sharded else None

        def reset() -> list[str]:
            """The environments of a group get one seed."""
            own = [indices[row] for row in rows for _ in range(self.generations)]
            records = [each.others | {"prompt": each.context["prompt"]} for each in map(self.data.fields, own)]
            seeds = [int(np.random.SeedSequence([*key, index]).generate_state(1)[0]) for index in own]
            return reset_all([each for row in rows for each in episodes[row]], records, seeds, runner)

        def on_device(device: Any, model: Model, adapter: Any) -> Iterator[Episode]:
            with jax.default_device(device):
                bound, rank = bind_placed(model, adapter), 0 if is_sharded else group.devices.index(device)
                weights = lay_out(model, bound)
                for start in range(0, len(indices), together):
                    if owners[start] == rank:
                        groups = [episodes[row] for row in range(start, min(start + together, len(indices)))]
                        shapes = self._shapes_for(groups, batch_size, group, reproducible=reproducible)
                        decoder = TurnDecoder(model, bound, weights, shapes, rules, holders=holders)
                        if compile_all and start == rank * together:
                            decoder.compile()
                        yield from decoder.converse([each for own in groups for each in own], runner)

        try:
            with group.together():
                observations = iter(first_decides(holders, reset))
                for row, own in episodes.items():
                    prompt = functools.cache(functools.partial(self._prompt, indices[row], own[0]))
                    for each, observation in zip(own, observations, strict=False):
                        check_readable(self.model, len(ids := prompt(observation)), "A prompt with its tools has")
                        limit = most_tokens(self.model, len(ids), self.max_new_tokens)
                        each.begin(observation, dataclasses.replace(self._transcript(ids), max_new_tokens=limit))
                for _ in runner.beside([on_device(*place) for place in places]):
                    beat()
        finally:
            for each in (each for own in episodes.values() for each in own if each.is_spoilt):
                each.kit.pool[:] = [other for other in each.kit.pool if other is not each.environment]
        found = {row: [each.exchange for each in own] for row, own in episodes.items()}
        if group.spans_processes and not is_sharded:
            everyone = from_all(group, {row: [each.as_json() for each in own] for row, own in found.items()})
            found = {row: [Exchange(**x) for x in everyone[rank][str(row)]] for row, rank in enumerate(owners)} | found
        rollout = Episodes(self, indices, [found[row] for row in range(len(indices))])
        rollout.hosts = owners if self.toolbox.has_environment else None
        return rollout

    def _shapes_for(self, groups: list[list[Episode]], batch_size: int, group: Group, *, reproducible: bool) -> Shapes:
        """Observations may make prompts longer than was planned, and those of a group differ."""
        own, longest = copy.copy(self), max(len(each.exchange.prompt) for episodes in groups for each in episodes)
        if longest > self.prompt_lengths.max():
            own.prompt_lengths = np.array([round_up(longest)])
        own.has_equal_prompts = all(x.exchange.prompt == each[0].exchange.prompt for each in groups for x in each)
        return own.shapes(batch_size, group, reproducible=reproducible)[0]
