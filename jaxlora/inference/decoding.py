"""Continuing prompts in a few compiled shapes. A row whose answer has ended takes the next prompt that waits."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlora.data.images.picture import Picture
from jaxlora.device_memory import advising
from jaxlora.errors import logger
from jaxlora.inference import decode_loop, guessing
from jaxlora.inference.checks import not_finite
from jaxlora.inference.decode_loop import NOT_FINITE, STRIDE, Drawn, Prompts, Rules
from jaxlora.inference.images import prompts_with_images
from jaxlora.inference.sampling import Sampling
from jaxlora.kernels import default_device
from jaxlora.lora.adapter import Adapter
from jaxlora.models.cache import cache_bytes, pad_prompts, reach_for, read_prompts, room_for_several, round_up
from jaxlora.models.layers.layer import Sharing
from jaxlora.models.model import Model
from jaxlora.models.prompts import can_pack, packed, padded, slots_after
from jaxlora.models.serving import Weights, bind_rows, lay_out, vocabulary_size

# A row has room for at least this long a prompt and answer, so that most calls share their shapes.
_PROMPT_ROOM, _ANSWER_ROOM = 256, 128
_ROOMY_ROWS = 16  # More rows than this share their room for prompts, to save memory.
_GUESSES = True  # Tests and benchmarks turn it off, to compare with plain decoding.


@dataclasses.dataclass(frozen=True)
class Request:
    """Checked prompts, each with its adapter, and how to continue them."""

    model: Model
    prompts: list[tuple[int, ...]]
    adapters: list[Adapter | None]
    max_new_tokens: int
    sampling: Sampling
    stops: np.ndarray  # [vocabulary] bool
    seed: int
    pictures: Sequence[Picture] = ()  # Those of the prompts, which are known by their ids only while they are held.


class Piece(NamedTuple):
    """The next few tokens of one answer, its stop token included."""

    number: int
    tokens: list[int]
    logprobs: np.ndarray | None  # In a rollout, those of the tokens, and the entropy of each draw.
    entropies: np.ndarray | None


class Waiting(NamedTuple):
    number: int  # With the seed, it decides the draws.
    tokens: tuple[int, ...]  # The prompt, and the first `made` tokens of its answer.
    made: int = 0


class Shapes(NamedTuple):
    """All that decides which programs are compiled."""

    rows: int
    capacity: int
    read_together: int  # The most prompts in one prefill.
    widths: tuple[int, ...] = ()  # What prompts are padded to, from the shortest up. By default, a round number.
    sharing: Sharing | None = None  # Then there must be a row for every answer, in the order of the prompts.
    packed: int | None = None  # The slots in one row that holds all the prompts of a prefill, in place of padding.


def most_tokens(model: Model, prompt_length: int, max_new_tokens: int) -> int:
    """How long an answer can be. A model with learnt positions cannot go past the last."""
    limit = model.config.position_limit
    return max_new_tokens if limit is None else min(max_new_tokens, limit - prompt_length + 1)


def continuations(
    request: Request, *, batch_size: int, stride: int = STRIDE, ended: Callable[[int], bool] = lambda number: False
) -> Iterator[tuple[int, list[int]]]:
    """(a prompt's number, its next few tokens) as they are made. Stop tokens are left out.

    After each stride, `ended` says whether the caller has had enough of a prompt's answer.
    """
    model, prompts, adapters = request.model, request.prompts, request.adapters
    rows, is_mixed = min(batch_size, _power_of_two(len(prompts))), any(each is not adapters[0] for each in adapters)
    # Similar lengths waste little padding together, and equal prompts are read once.
    order = sorted(range(len(prompts)), key=lambda number: (len(prompts[number]), prompts[number]))
    batches = [order[start : start + rows] for start in range(0, len(order), rows)]

    def kind(batch: list[int]) -> tuple[Shapes, int]:
        shapes = shapes_for(model, rows, len(prompts[batch[-1]]), request.max_new_tokens, is_mixed)
        return shapes, batch[0] if is_mixed else 0  # Where each row has its own adapter, it keeps its prompt.

    with advising("generating", default_device(), "lower batch_size or max_new_tokens", "quantise the model"):
        for (shapes, _), alike in itertools.groupby(batches, kind):
            numbers = [number for batch in alike for number in batch]
            bound = bind_rows(model, [adapters[number] for number in (numbers + numbers[-1:] * rows)[:rows]], rows)
            rules = Rules(request.sampling, request.stops[: vocabulary_size(model, bound)], np.uint32(request.seed))
            decoder = Decoder(model, bound, lay_out(model, bound), shapes, rules, is_mixed)
            waiting = [Waiting(number, prompts[number]) for number in numbers]
            for piece in decoder.run(waiting, request.max_new_tokens, stride, ended):
                yield piece.number, [token for token in piece.tokens if not request.stops[token]]


def working_bytes(model: Model, rows: int, longest: int, max_new_tokens: int) -> int:
    """The memory that `continuations` takes for so many prompts at once: their cache, the prefill's, and the logits."""
    shapes = shapes_for(model, _power_of_two(rows), longest, max_new_tokens, is_mixed=False)
    read = (1, shapes.packed) if shapes.packed else (shapes.rows, round_up(longest, _PROMPT_ROOM))
    copies = 4 + guessing.WIDTH * bool(guessing.pass_cost(model, shapes.rows))  # Sampling holds a few, in float32.
    logits = 4 * copies * shapes.rows * model.config.vocab_size
    return cache_bytes(model, shapes.rows, shapes.capacity) + cache_bytes(model, *read, windowed=False) + logits


def shapes_for(model: Model, rows: int, longest: int, max_new_tokens: int, is_mixed: bool) -> Shapes:
    room = round_up(longest, _PROMPT_ROOM * min(rows, _ROOMY_ROWS) // rows)
    shapes = Shapes(rows, room + round_up(max_new_tokens, _ANSWER_ROOM), rows)
    if is_mixed or not can_pack(model.config):
        return shapes
    return shapes._replace(packed=round_up(longest, min(rows * _PROMPT_ROOM, model.kernels.useful_slots) // 2))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclasses.dataclass
class Decoder:
    """Some rows of one cache, and the prompts that wait for one."""

    model: Model
    bound: Any
    weights: Weights
    shapes: Shapes
    rules: Rules
    by_row: bool = False  # Whether `bound` has an adapter for each row, in the order of the prompts.

    def __post_init__(self) -> None:
        if self.model.kernels.launch_blocks:
            self.rules = self.rules._replace(sampling=self.rules.sampling.compiled_in())

    def run(
        self,
        prompts: Sequence[Waiting],
        max_new_tokens: int,
        stride: int = STRIDE,
        ended: Callable[[int], bool] = lambda number: False,
    ) -> Iterator[Piece]:
        self._unread, self._max_new_tokens = collections.deque(prompts), max_new_tokens
        keep_rows = self.by_row or self.shapes.sharing
        self._own_rows = {each.number: row for row, each in enumerate(prompts)} if keep_rows else {}
        self._ready: collections.deque[tuple[Waiting, Prompts, int]] = collections.deque()
        self._rows: list[Waiting | None] = [None] * self.shapes.rows
        self._left = np.zeros(self.shapes.rows, np.int32)
        shapes, self._went_past = self.shapes, False
        is_greedy = self.rules.round is None and not self.rules.sampling.temperature
        cost = guessing.pass_cost(self.model, shapes.rows) if _GUESSES and is_greedy else None
        self._guesser = guessing.Guesser(shapes.rows, cost) if cost else None
        self._room = room_for_several(self.model.config, shapes.capacity)
        self._state = decode_loop.empty_state(self.weights, self.rules, shapes.rows, shapes.capacity, shapes.sharing)
        while self._unread or self._ready or self._left.any():
            # Rows with adapters of their own go on only together.
            can_admit = not (self.by_row and self._left.any()) and bool(self._unread or self._ready)
            if can_admit and not self._left.all():
                drawn = self._admit()
            else:
                # Taking prompts has a cost of its own, so it waits until a few rows are free.
                fewest = self.shapes.rows - max(1, self.shapes.rows // 16) if can_admit else 0
                drawn = self._guess() or self._advance(stride, fewest)
            yield from self._collect(drawn, ended)
        del self._state  # The next run's cache would otherwise be made beside this one.
        if self._went_past:
            limit = self.model.config.max_position_embeddings
            logger.warning("A prompt and its answer went past the %d positions that the model was made for.", limit)

    def compile(self) -> None:
        """Compile the programs for all the `widths` now."""
        for width in self.shapes.widths:
            prompt = (0,) * min(width, self.model.config.position_limit or width)
            list(self.run([Waiting(0, prompt)], 1))

    def _guess(self) -> Drawn | None:
        """The tokens from a pass with guesses, if one is likely to pay now."""
        if not (guesser := self._guesser) or guesser.wait:
            return None
        needed = np.array([len(each.tokens) if each else 0 for each in self._rows]) * (self._left > 0)
        if needed.max() + guessing.WIDTH > self._room and self._room < self.shapes.capacity:
            guesser.wait = STRIDE  # A window's ring is full.
            return None
        guesses = guesser.guesses(self._left, is_crowded=len(self._unread) + len(self._ready) >= self.shapes.rows)
        if guesses is None:
            return None
        reach = reach_for(self.model, self._state.cache, round_up(int(needed.max()) + guessing.WIDTH))
        self._state, drawn = decode_loop.check_guesses(
            self.weights, self._state, self.rules, self._left, guesses, reach
        )
        guesser.note((np.asarray(drawn.tokens) >= 0).sum(-1))
        return drawn

    def _advance(self, stride: int, fewest: int) -> Drawn:
        stride = min(stride, self._guesser.wait) if self._guesser else stride
        going = [each for each, left in zip(self._rows, self._left, strict=True) if each and left]
        needed = max(each.made if self.shapes.sharing else len(each.tokens) for each in going)
        reach = reach_for(self.model, self._state.cache, needed)
        limits = self._left, np.int32(stride if reach is None else min(stride, reach - needed + 1)), np.int32(fewest)
        self._state, drawn = decode_loop.advance_rows(self.weights, self._state, self.rules, *limits, reach)
        if self._guesser:
            self._guesser.wait -= int((np.asarray(drawn.tokens) >= 0).sum(-1).max())
        return drawn

    def _read(self) -> None:
        """Prefill the next prompts."""
        most, distinct = self.shapes.read_together, []
        taken: list[tuple[Waiting, int]] = []
        if self.by_row:
            taken = [(each, self._own_rows[each.number]) for each in self._unread]
            distinct = [next((each.tokens for each, own in taken if own == row), (0,)) for row in range(most)]
            self._unread.clear()
        free = self.shapes.packed or math.inf
        while self._unread:
            if (tokens := self._unread[0].tokens) not in distinct[-1:]:
                free -= slots_after(distinct[-1] if distinct else (), tokens)
                if free < 0 or len(distinct) == most:
                    break
                distinct.append(tokens)
            taken.append((self._unread.popleft(), len(distinct) - 1))
        if self.shapes.packed:
            rows = packed(distinct + distinct[-1:] * (most - len(distinct)), self.shapes.packed)
        else:
            distinct += distinct[:1] * (min(_power_of_two(len(distinct)), most) - len(distinct))
            width = next((each for each in self.shapes.widths if each >= max(map(len, distinct))), None)
            ids, lengths = pad_prompts(distinct, width)
            rows = padded(ids.astype(np.int32), lengths)
        rows = prompts_with_images(self.model, self.bound, rows, self.by_row)
        prompts = Prompts(rows, *read_prompts(self.model, self.bound, rows))
        self._ready.extend((each, prompts, source) for each, source in taken)

    def _admit(self) -> Drawn:
        """Give free rows to prompts of one prefill, and draw their first tokens."""
        if not self._ready:
            self._read()
        prompts, free = self._ready[0][1], collections.deque(np.flatnonzero(self._left == 0))
        sources, numbers, made = np.full((3, self.shapes.rows), -1, np.int32)
        while free and self._ready:
            each, _, source = self._ready.popleft()
            row = self._own_rows[each.number] if self._own_rows else free.popleft()
            self._rows[row], sources[row], numbers[row], made[row] = each, source, each.number, each.made
            self._left[row] = self._allowed(each) - each.made
            if self._guesser:
                self._guesser.start(int(row), each.tokens, each.made)
            # Past this length long RoPE turns every earlier token in another way, so they are all read again.
            if (long_after := self.model.config.long_after) and len(each.tokens) <= long_after:
                self._left[row] = min(self._left[row], long_after - len(each.tokens) + 1)
        self._state, drawn = decode_loop.admit(self.weights, self._state, self.rules, prompts, sources, numbers, made)
        return drawn

    def _allowed(self, each: Waiting) -> int:
        return most_tokens(self.model, len(each.tokens) - each.made, self._max_new_tokens)

    def _collect(self, drawn: Drawn, ended: Callable[[int], bool]) -> Iterator[Piece]:
        tokens, *scores = (None if each is None else np.asarray(each) for each in drawn)
        assert tokens is not None
        if (tokens == NOT_FINITE).any():
            raise not_finite(self.model, "logits")
        for row, each in enumerate(self._rows):
            if each is None or not (new := tokens[row][tokens[row] >= 0].tolist()):
                continue
            yield Piece(each.number, new, *(None if x is None else x[row, : len(new)] for x in scores))
            self._rows[row] = each = Waiting(each.number, (*each.tokens, *new), each.made + len(new))
            self._went_past |= len(each.tokens) - 1 > self.model.config.max_position_embeddings
            self._left[row] -= len(new)
            if self._guesser:
                self._guesser.add(row, new)
            if self.rules.stops[new[-1]] or ended(each.number):
                self._left[row] = 0
            elif not self._left[row] and each.made < self._allowed(each):
                self._unread.append(each)
