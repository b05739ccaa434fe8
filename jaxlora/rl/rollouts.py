"""Sampling groups of answers to learn from, on every device and in shapes that a run compiles once."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.data.pack.row_lengths import round_up
from jaxlora.data.source import Policy
from jaxlora.device_memory import bytes_of
from jaxlora.inference.answers import Transcript
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.decode_loop import Rules
from jaxlora.inference.decoding import Decoder, Shapes, Waiting
from jaxlora.inference.sampling import Sampling
from jaxlora.kernels.compiling import KernelJit
from jaxlora.lora.apply import bind
from jaxlora.models.cache import cache_bytes
from jaxlora.models.layers.layer import Sharing
from jaxlora.models.model import Model
from jaxlora.models.serving import lay_out
from jaxlora.parallel.group import Group

_LEAST_CACHE = 2**31  # Bytes that keys and values may take, or else half as many as the weights.
_bind = KernelJit(bind)


class Rollout(NamedTuple):
    """G answers to each of B prompts, padded to N tokens. An answer that stopped ends in its stop token."""

    tokens: np.ndarray  # [B, G, N] int32
    logprobs: np.ndarray  # [B, G, N] float32
    lengths: np.ndarray  # [B, G] int32
    entropy: np.ndarray  # [B, G] float32: the sum over an answer's draws


@dataclasses.dataclass(frozen=True)
class Sampler:
    model: Model
    generations: int
    max_new_tokens: int
    rows: int | None  # How many answers a device samples at once, if the user has said.
    sampling: Sampling
    stops: np.ndarray  # [vocabulary] bool
    prompt_lengths: np.ndarray  # Of all the prompts that it may be given.
    # For a prompt's tokens, what says when an answer holds a stop string. None if there are no stop strings.
    transcript: Callable[[Sequence[int]], Transcript] | None

    def shapes(self, batch_size: int, group: Group, *, reproducible: bool) -> tuple[Shapes, int]:
        """The shapes of decoding, and how many prompts one device takes at a time."""
        longest, kernels = int(self.prompt_lengths.max()), self.model.for_device(group.local[0]).kernels
        usual = np.quantile(self.prompt_lengths, [0.8, 1], method="higher")
        widths = tuple(sorted({round_up(each, 32) for each in usual}))
        capacity = round_up(longest + self.max_new_tokens, 32)
        # Rounding depends on the shapes. So they never depend on free memory, and if `reproducible` not on the devices.
        prompts = 1 if reproducible else -(-batch_size // (group.size if self.model.mesh is None else 1))
        room, most = max(_LEAST_CACHE, bytes_of(jax.tree.leaves(self.model)) // 2), self.rows or kernels.rollout_rows
        # If all the answers fit at once, a row never changes its prompt, and a group can read one copy of it.
        shared = Shapes(
            prompts * self.generations, self.max_new_tokens, 1, widths, Sharing(self.generations, widths[-1])
        )
        fits = shared.rows <= most and (self.rows or self.cache_bytes(shared) <= room)
        if fits and can_share_prefixes(self.model, capacity):
            return shared, prompts
        fitting = 1 << max(room // max(cache_bytes(self.model, 1, capacity), 1), 1).bit_length() - 1
        return Shapes(min(shared.rows, self.rows or min(most, fitting)), capacity, 1, widths), prompts

    def cache_bytes(self, shapes: Shapes) -> int:
        """Those of the rows, of the prompts that they share, and of the one that has just been read."""
        prompts = 1 + (shapes.rows // self.generations if shapes.sharing else 0)
        return cache_bytes(self.model, shapes.rows, shapes.capacity) + cache_bytes(
            self.model, prompts, shapes.widths[-1]
        )

    def sample(
        self,
        policy: Policy,
        prompts: Sequence[tuple[int, Sequence[int]]],
        rules: tuple[int, int],
        batch_size: int,
        *,
        reproducible: bool,
        compile_all: bool = False,
    ) -> Rollout:
        """Answers to (number, tokens) prompts. Their draws depend on the number and on `rules`: (seed, round)."""
        group, adapter, places = policy.group, policy.adapter(), policy.local_models()
        shapes, together = self.shapes(batch_size, group, reproducible=reproducible)
        size = (batch_size, self.generations, self.max_new_tokens)
        found = Rollout(
            np.zeros(size, np.int32),
            np.zeros(size, np.float32),
            np.zeros(size[:2], np.int32),
            np.zeros(size[:2], np.float32),
        )
        owners = np.arange(batch_size) // together % (group.size if self.model.mesh is None else 1)
        own_rules = Rules(self.sampling, self.stops, np.uint32(rules[0]), np.uint32(rules[1]))

        given_up = threading.Event()

        def go_on() -> None:
            if given_up.is_set():
                raise CancelledError
            policy.beat()

        def on_device(device: Any, model: Model) -> None:
            rank = group.devices.index(device) if self.model.mesh is None else 0
            with jax.default_device(device):
                bound = _bind(model, adapter)
                decoder = Decoder(model, bound, lay_out(model, bound), shapes, own_rules)
                if compile_all:
                    decoder.compile()
                for start in range(0, len(prompts), together):
                    if owners[start] == rank:
                        own = Rollout(*(array[start : start + together] for array in found))
                        self._fill(own, decoder, prompts[start : start + together], go_on)

        if len(places) == 1:
            on_device(*places[0])
        else:
            threads = ThreadPoolExecutor(len(places), "jaxlora-rollout")
            try:
                list(threads.map(on_device, *zip(*places, strict=True)))
            finally:  # Neither Ctrl-C nor a device that hangs should wait for the answers under way.
                given_up.set()
                threads.shutdown(wait=False)
        if group.spans_processes and self.model.mesh is None:
            found = Rollout(
                *(each[owners, np.arange(batch_size)] for each in group.fetch_all(group.replicate(tuple(found))))
            )
        return Rollout(*(array[: len(prompts)] for array in found))

    def _fill(
        self, into: Rollout, decoder: Decoder, prompts: Sequence[tuple[int, Sequence[int]]], beat: Callable[[], None]
    ) -> None:
        count = self.generations
        waiting = [Waiting(number * count + n, tuple(tokens)) for number, tokens in prompts for n in range(count)]
        # A mixture may draw one prompt twice, and its answers are then the same.
        places: dict[int, list[tuple[int, int]]] = {}
        for index, each in enumerate(waiting):
            places.setdefault(each.number, []).append(divmod(index, count))
        waiting = list({each.number: each for each in waiting}.values())
        texts = {each.number: self.transcript(each.tokens) for each in waiting} if self.transcript else {}
        ended = functools.partial(_holds_stop_string, texts)
        for piece in decoder.run(waiting, self.max_new_tokens, ended=ended):
            assert piece.logprobs is not None and piece.entropies is not None
            start = into.lengths[places[piece.number][0]]
            end = start + len(piece.tokens)
            if texts:
                texts[piece.number].add(piece.tokens)
                end = len(texts[piece.number].tokens)
            for place in places[piece.number]:
                into.tokens[place][start:end] = piece.tokens[: end - start]
                into.logprobs[place][start:end] = piece.logprobs[: end - start]
                into.lengths[place] = end
                for entropy in piece.entropies[: end - start]:  # One by one, however the answer was cut into pieces.
                    into.entropy[place] += entropy
            beat()


def _holds_stop_string(texts: dict[int, Transcript], number: int) -> bool:
    return number in texts and texts[number].stopped
