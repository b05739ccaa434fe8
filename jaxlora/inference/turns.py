"""Decoding episodes. A row keeps its cache while it waits for a reply, and then reads the reply into it.

Nothing that is computed may depend on when a reply comes. So an episode has one row throughout, every step is the same
program, a prompt is read again only by itself, and a draw's key comes from its place in its episode. A reply is read in
chunks or a token a step, as the episode alone decides, and a row always has the same place in a pass that reads chunks.
A row's arithmetic is then its own, whichever other rows are moving. That is not so where experts take the rows in
shared tiles, and processes that hold one model between them must make the same calls. There, replies are taken when no
row can go on.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from jaxlora.inference import decode_loop
from jaxlora.inference.checks import not_finite
from jaxlora.inference.decode_loop import NO_TOKEN, NOT_FINITE, STRIDE, Drawn
from jaxlora.inference.decoding import Decoder, Waiting
from jaxlora.inference.episodes import Episode
from jaxlora.inference.tools.running import Runner
from jaxlora.models.cache import room_for_several, round_up
from jaxlora.parallel.group import Group

_POLL = 4  # Tokens between two looks at the replies that are awaited.
_GRACE_SECONDS = 0.005  # A quick tool is waited for, since its row would otherwise idle for several tokens.
# Reading a prompt is at least this much faster than decoding as many tokens. It is worth a new shape for this many.
_READING_SPEED, _LONG_REPLY = 16, 128
_CHUNK = 32  # The tokens of a reply that a row reads in one pass.
_PATIENCE = 8  # The steps for which rows with chunks to read wait for others to fill the pass.
_FILLED = 0.75  # About this share of the places in such passes is used.


def from_all(group: Group, value: Any) -> list[Any]:
    """For each device, the JSON `value` of its process."""
    written = json.dumps(value).encode()
    longest = int(group.fetch_all(group.replicate(np.int32(len(written)))).max())
    padded = np.frombuffer(written.ljust(round_up(longest, 4096)), np.uint8)
    return [json.loads(each.tobytes()) for each in group.fetch_all(group.replicate(padded))]


def first_decides(group: Group | None, function: Callable[[], Any]) -> Any:
    """The JSON value that `function` gives in the first process of `group`. The others do not call it."""
    if group is None or not group.spans_processes:
        return function()
    with group.together():
        value = function() if group.leads else None
    return from_all(group, value)[0]


@dataclasses.dataclass
class TurnDecoder(Decoder):
    """The `holders` are the devices of a sharded base. Only the first of their processes calls tools."""

    holders: Group | None = None

    def converse(self, episodes: Sequence[Episode], runner: Runner, stride: int = STRIDE) -> Iterator[Episode]:
        """Play episodes to their ends, a row each at a time. One is given whenever it has gained something."""
        self._own_rows, self._runner, rows = {}, runner, self.shapes.rows
        for start in range(0, len(episodes), rows):
            yield from self._play(episodes[start : start + rows], stride)

    def compile(self) -> None:
        super().compile()
        shapes, places = self.shapes, self._places
        if self._chunk_pays(min(_CHUNK, room_for_several(self.model.config, shapes.capacity))):
            state = decode_loop.empty_state(self.weights, self.rules, shapes.rows, shapes.capacity, shapes.sharing)
            nothing = np.full((places, _CHUNK), NO_TOKEN, np.int32)
            decode_loop.give_rows(self.weights, state, np.arange(places, dtype=np.int32), nothing)

    @property
    def _places(self) -> int:
        """The rows in a pass that reads chunks. A row's place there is its number modulo this."""
        return min(self.model.kernels.reading_rows, self.shapes.rows)

    def _play(self, episodes: Sequence[Episode], stride: int) -> Iterator[Episode]:
        shapes, self._episodes = self.shapes, episodes
        self._state = decode_loop.empty_state(self.weights, self.rules, shapes.rows, shapes.capacity, shapes.sharing)
        self._left = np.zeros(shapes.rows, np.int32)  # The tokens that each row may yet add, given ones among them.
        self._given: list[list[int]] = [[] for _ in episodes]
        self._chunks: dict[int, list[int]] = {}  # What rows are to read in chunks, before their given tokens.
        self._waited = 0  # The steps that have been taken since none had any.
        self._awaited: dict[int, futures.Future[Any] | None] = {}
        self._outgrown: list[int] = []  # The rows that are to be read again.
        is_eager = not (self.model.config.experts or (self.holders and self.holders.spans_processes))
        yield from self._start(range(len(episodes)))
        self.shapes = shapes._replace(packed=None)  # What is read again may be longer than any prompt.
        while self._left.any() or self._awaited or self._outgrown or self._chunks:
            if self._outgrown:
                yield from self._start([self._outgrown.pop(0)])
                continue
            if self._awaited and (is_eager or not self._left.any()):
                for row, reply in self._quick_replies() if is_eager else self._all_replies():
                    self._resume(row, reply)
                    yield episodes[row]
            if not self._read_chunks() and self._left.any():
                polls = is_eager and (self._awaited or self._chunks)
                yield from self._note(self._step(min(stride, _POLL) if polls else stride))
        del self._state
        self.shapes = shapes

    def _start(self, rows: Sequence[int]) -> Iterator[Episode]:
        """Read all that these rows' episodes have so far, and draw the next token of each."""
        episodes, waiting = self._episodes, iter(rows)
        self._unread = collections.deque(
            Waiting(episodes[row].number, tuple(episodes[row].ids), len(episodes[row].exchange.tokens)) for row in rows
        )
        while self._unread:
            self._ready = collections.deque()
            self._read()
            sources, numbers, made = np.full((3, self.shapes.rows), -1, np.int32)
            for (each, _, source), row in zip(self._ready, waiting, strict=False):
                sources[row], numbers[row], made[row] = source, each.number, each.made
                self._left[row] = self._allowed_now(episodes[row])
            arguments = self._ready.pop()[1], sources, numbers, made
            self._ready.clear()
            self._state, drawn = decode_loop.admit(self.weights, self._state, self.rules, *arguments)
            yield from self._note(drawn)

    def _allowed_now(self, episode: Episode) -> int:
        """Past `long_after` tokens, long RoPE turns every earlier one in another way, so they are all read again."""
        long_after, length = self.model.config.long_after or 0, len(episode.ids)
        return min(episode.room, long_after - length + 1) if length <= long_after else episode.room

    def _step(self, stride: int) -> Drawn:
        """It returns as soon as a turn ends, so that the turn's tools can start."""
        given = np.full((self.shapes.rows, STRIDE), NO_TOKEN, np.int32)
        for row, ids in enumerate(self._given):
            given[row, : len(ids[:STRIDE])] = ids[:STRIDE]
        limits = self._left.copy(), np.int32(stride), np.int32(np.count_nonzero(self._left) - 1)
        self._state, drawn = decode_loop.advance_rows(self.weights, self._state, self.rules, *limits, None, given)
        return drawn

    def _note(self, drawn: Drawn) -> Iterator[Episode]:
        tokens, *scores = (np.asarray(each) for each in drawn if each is not None)
        if (tokens == NOT_FINITE).any():
            raise not_finite(self.model, "logits")
        counts, called, leads = (tokens >= 0).sum(-1), [], self.holders is None or self.holders.leads
        self._waited += int(counts.max()) if self._chunks else 0
        for row in np.flatnonzero(counts).tolist():
            episode, count = self._episodes[row], int(counts[row])
            own = slice(len(self._given[row]), count)
            del self._given[row][:count]
            self._left[row] -= count
            if new := tokens[row, own].tolist():
                if episode.add(new, [each[row, own] for each in scores], stops=bool(self.rules.stops[new[-1]])):
                    self._awaited[row] = self._runner.start(episode.reply(self._runner)) if leads else None
                    called.append(self._awaited[row])
                if row in self._awaited or episode.exchange.finish_reason:
                    self._left[row] = 0
                elif not self._left[row]:
                    self._outgrown.append(row)
            yield episode
        futures.wait(filter(None, called), _GRACE_SECONDS)

    def _quick_replies(self) -> list[tuple[int, Any]]:
        """Those that have come. If no row can go on without one, it waits for the first."""
        awaited = {row: each for row, each in self._awaited.items() if each}
        if not (self._left.any() or self._chunks):
            self._runner.wait(awaited.values())
        return [(row, each.result()) for row, each in awaited.items() if each.done()]

    def _all_replies(self) -> list[tuple[int, Any]]:
        def results() -> list[Any]:
            for each in (awaited := list(filter(None, self._awaited.values()))):
                self._runner.wait([each])
            return [each.result() for each in awaited]

        return list(zip(list(self._awaited), first_decides(self.holders, results), strict=True))

    def _resume(self, row: int, reply: Any) -> None:
        episode = self._episodes[row]
        del self._awaited[row]
        if not (ids := episode.take(reply)):
            return
        length, long_after = len(episode.ids), self.model.config.long_after or 0
        chunked = self._chunked(episode, len(ids))
        # A rollout compiles its shapes once, and has rows enough to make a step worth its cost.
        long = max(_LONG_REPLY, length * self.shapes.rows / _READING_SPEED)
        if (not self.shapes.widths and len(ids) - chunked >= long) or length - len(ids) - 1 <= long_after < length:
            self._outgrown.append(row)
        elif chunked:
            self._chunks[row], self._given[row] = ids[:chunked], ids[chunked:]
        else:
            self._given[row], self._left[row] = list(ids), len(ids) + self._allowed_now(episode)

    def _chunked(self, episode: Episode, count: int) -> int:
        """How many of a reply's tokens, which are the episode's last `count`, are to be read in chunks."""
        held = len(episode.exchange.tokens if self.shapes.sharing else episode.ids) - count - 1
        count = max(0, min(count, room_for_several(self.model.config, self.shapes.capacity) - held))
        whole = count - count % _CHUNK if self._chunk_pays(_CHUNK) else 0
        return count if self._chunk_pays(count % _CHUNK) else whole

    def _chunk_pays(self, tokens: int) -> bool:
        """Whether a chunk for each row is less work than so many steps, in which all the rows can read at once."""
        cost = functools.partial(self.model.kernels.step_cost, compact=self.model.is_compact)
        return self.shapes.rows / self._places / _FILLED * cost(self._places * _CHUNK) < tokens * cost(self.shapes.rows)

    def _read_chunks(self) -> bool:
        """Make a pass if it is full or due, and say whether it was. A row that has read its last chunk goes on."""
        places, self._waited = self._places, self._waited if self._left.any() else _PATIENCE
        readers = {row % places: row for row in reversed(self._chunks)}
        if not readers:
            self._waited = 0
        if len(readers) < places and self._waited < _PATIENCE:
            return False
        rows = np.array([readers.get(place, place) for place in range(places)], np.int32)
        given = np.full((places, _CHUNK), NO_TOKEN, np.int32)
        for place, row in readers.items():
            ids = self._chunks.pop(row)
            given[place, : len(ids)] = ids[:_CHUNK]
            if ids[_CHUNK:]:
                self._chunks[row] = ids[_CHUNK:]
            else:
                self._left[row] = len(self._given[row]) + self._allowed_now(self._episodes[row])
        self._state = decode_loop.give_rows(self.weights, self._state, rows, given)
        self._state.last.block_until_ready()  # Replies that come meanwhile can then fill the next pass.
        return True
