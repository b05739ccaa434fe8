"""Sampling groups of answers to learn from, on every device and in shapes that a run compiles once."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.data import Dataset
from jaxlora.data.pack.row_lengths import round_up
from jaxlora.device_memory import bytes_of
from jaxlora.inference.answers import Answer, Transcript
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.decode_loop import Rules
from jaxlora.inference.decoding import Decoder, Shapes, Waiting
from jaxlora.inference.sampling import Sampling
from jaxlora.inference.trajectory import Trajectory
from jaxlora.kernels.compiling import KernelJit
from jaxlora.lora.adapter import vocabulary_of
from jaxlora.lora.apply import bind
from jaxlora.lora.chat_format import ChatFormat, format_of
from jaxlora.models.cache import cache_bytes
from jaxlora.models.layers.layer import Sharing
from jaxlora.models.model import Model
from jaxlora.models.serving import lay_out
from jaxlora.parallel.group import Group

_LEAST_CACHE = 2**31  # Bytes that keys and values may take, or else half as many as the weights.


@KernelJit
def bind_placed(model: Model, stacked: Any) -> Any:
    return bind(model, jax.tree.map(lambda leaf: leaf[0], stacked))


class Draws(NamedTuple):
    """G answers to each of B prompts, padded to N tokens. An answer that stopped ends in its stop token."""

    tokens: np.ndarray  # [B, G, N] int32
    logprobs: np.ndarray  # [B, G, N] float32
    lengths: np.ndarray  # [B, G] int32
    entropy: np.ndarray  # [B, G] float32: the sum over an answer's draws

    @classmethod
    def empty(cls, *size: int) -> "Draws":
        return cls(*(np.zeros(shape, kind) for shape in (size, size[:2]) for kind in (np.int32, np.float32)))


class Rollout(list[list[Trajectory]]):
    """What `Trainer.sample` gives: a list with a group of trajectories for each prompt.

    `lengths` is an array [prompts, generations] with the number of sampled tokens in each.
    """

    origin: tuple[str, int] | None = None  # That of the update of its prompts.
    hosts: np.ndarray | None = None  # With environments, the rank of a device whose process has each group's.

    def __init__(self, sampler: "Sampler", indices: Sequence[int], draws: Draws) -> None:
        self.sampler, self.indices, self.draws, self.lengths = sampler, indices, draws, draws.lengths
        super().__init__(map(self._group, indices, draws.tokens, draws.logprobs, draws.lengths))

    def arrays(self) -> dict[str, np.ndarray]:
        """What `Sampler.rollout` makes it again from."""
        return self.draws._asdict()

    def _group(self, index: int, tokens: np.ndarray, logprobs: np.ndarray, lengths: np.ndarray) -> list[Trajectory]:
        example, fields, group = self.sampler.data[index], self.sampler.data.fields(index).others, []
        prompt, extras = example.tokens[0], {name: values[0] for name, values in example.extras.items()}
        for ids, own, length in zip(tokens, logprobs, lengths, strict=True):
            whole, answer = np.concatenate([prompt, ids[:length]]), self.sampler.answer(index, ids[:length].tolist())
            group.append(Trajectory(whole, np.arange(len(whole)) >= len(prompt), own[:length], answer, fields, extras))
        return group


class Sampler:
    """Draws `generations` answers to prompts of `data`. `rows` is the most that a device samples at once."""

    has_equal_prompts = True  # Within a group.

    def __init__(
        self,
        model: Model,
        adapter: Any,
        data: Dataset,
        generations: int,
        max_new_tokens: int,
        sampling: Sampling,
        rows: int | None = None,
    ) -> None:
        self.model, self.data, self.sampling, self.rows = model, data, sampling, rows
        self.generations, self.max_new_tokens, self.prompt_lengths = generations, max_new_tokens, data.each("longest")
        own = format_of(adapter) or ChatFormat()
        self._format = data.format or own
        stop_ids = [*self._format.stop_token_ids, *own.stop_token_ids]
        self.stops = np.isin(np.arange(vocabulary_of(model, adapter)), stop_ids)

    def _transcript(self, prompt: Sequence[int]) -> Transcript:
        tokenizer, own = self.data.tokenizer, self._format
        hidden = tokenizer.special_ids.difference(own.answer_token_ids) if tokenizer else None
        return Transcript(tokenizer, prompt, self.max_new_tokens, own.stop_strings if tokenizer else (), hidden)

    def answer(self, index: int, ids: list[int]) -> Answer:
        """The tokens that were drawn for a prompt, read as text. Its `token_ids` keep the stop token."""
        transcript, has_stop_token = self._transcript(self.data[index].tokens[0].tolist()), bool(self.stops[ids[-1]])
        transcript.add(ids[: len(ids) - has_stop_token])
        reason = "stop" if has_stop_token or transcript.stopped else "length"
        return dataclasses.replace(transcript.answer(), finish_reason=reason, token_ids=ids)

    def rollout(self, indices: Sequence[int], arrays: Mapping[str, np.ndarray]) -> Rollout:
        return Rollout(self, indices, Draws(*(arrays[name] for name in Draws._fields)))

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
        if fits and self.has_equal_prompts and can_share_prefixes(self.model, capacity):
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
        """`places` has a device, its base and its adapter. A prompt's draws depend on its index and on `key` alone."""
        prompts = [(index, self.data[index].tokens[0].tolist()) for index in indices]
        shapes, together = self.shapes(batch_size, group, reproducible=reproducible)
        found = Draws.empty(batch_size, self.generations, self.max_new_tokens)
        owners = np.arange(batch_size) // together % (group.size if self.model.mesh is None else 1)
        rules, given_up = Rules(self.sampling, self.stops, np.uint32(key[0]), np.uint32(key[1])), threading.Event()

        def go_on() -> None:
            if given_up.is_set():
                raise CancelledError
            beat()

        def on_device(device: Any, model: Model, adapter: Any) -> None:
            rank = group.devices.index(device) if self.model.mesh is None else 0
            with jax.default_device(device):
                bound = bind_placed(model, adapter)
                decoder = Decoder(model, bound, lay_out(model, bound), shapes, rules)
                if compile_all:
                    decoder.compile()
                for start in range(0, len(prompts), together):
                    if owners[start] == rank:
                        own = Draws(*(array[start : start + together] for array in found))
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
            found = Draws(
                *(each[owners, np.arange(batch_size)] for each in group.fetch_all(group.replicate(tuple(found))))
            )
        return Rollout(self, indices, Draws(*(array[: len(prompts)] for array in found)))

    def _fill(
        self, into: Draws, decoder: Decoder, prompts: Sequence[tuple[int, Sequence[int]]], beat: Callable[[], None]
    ) -> None:
        count = self.generations
        waiting = [Waiting(number * count + n, tuple(tokens)) for number, tokens in prompts for n in range(count)]
        # A mixture may draw one prompt twice, and its answers are then the same.
        places: dict[int, list[tuple[int, int]]] = {}
        for index, each in enumerate(waiting):
            places.setdefault(each.number, []).append(divmod(index, count))
        waiting = list({each.number: each for each in waiting}.values())
        has_stop_strings = self._format.stop_strings and self.data.tokenizer
        texts = {each.number: self._transcript(each.tokens) for each in waiting if has_stop_strings}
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
