"""Generation with tools or an environment, by the loop that GRPO samples with."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlora.data import Tokenizer
from jaxlora.data.read.values import plain_value
from jaxlora.data.text.template import read_variables
from jaxlora.device_memory import advising
from jaxlora.errors import InputError, check_number
from jaxlora.inference.answers import Stream, Transcript
from jaxlora.inference.decode_loop import Rules
from jaxlora.inference.decoding import Request, shapes_for
from jaxlora.inference.episodes import Episode, prompt_ids, reset_all
from jaxlora.inference.tools.running import Runner
from jaxlora.inference.tools.toolbox import Toolbox
from jaxlora.inference.tuned import as_trained, warn_of_another_template
from jaxlora.inference.turns import TurnDecoder, first_decides
from jaxlora.kernels import default_device
from jaxlora.models.model import Model
from jaxlora.models.serving import adapters_by_row, bind_rows, lay_out, vocabulary_size
from jaxlora.parallel.group import Group

_PROMPTING = {"prompt", "system", "tools", "chat_template_kwargs", "image", "images"}  # The others are for `reset`.


class Conversations:
    """An episode for each prompt, which is a list of messages or a record that has those as its `prompt`."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        prompts: Sequence[Any],
        adapter: Any,
        toolbox: Toolbox,
        variables: Any,
        seed: int,
    ) -> None:
        check_number("seed", seed, whole=True, least=0, below=2**32)
        self.runner, self.episodes, records = Runner(toolbox.threads), [], list(map(_as_record, prompts))
        if not isinstance(tokenizer, Tokenizer) or not all(records):
            raise InputError("Tools and environments need a tokenizer, and each prompt as a list of messages.")
        variables = read_variables(plain_value(variables or {}), "chat_template_kwargs")
        adapters, mesh = adapters_by_row(adapter, len(prompts)), getattr(model, "mesh", None)
        self._group = Group(tuple(mesh.devices.flat)) if mesh else None
        tokenizers = {id(each): as_trained(tokenizer, each) for each in adapters}
        for each in {id(each): each for each in adapters}.values():
            warn_of_another_template(tokenizer, each)
        for number, (record, own) in enumerate(zip(records, adapters, strict=True)):
            name = toolbox.name_in(record)
            joiner = toolbox.joiner(tokenizers[id(own)], name, variables)
            self.episodes.append(Episode(number, toolbox, toolbox.kits[name], joiner))

        def reset() -> list[str]:
            seeds = [int(np.random.SeedSequence([seed, n]).generate_state(1)[0]) for n in range(len(records))]
            return reset_all(self.episodes, records, seeds, self.runner)

        self._observations = first_decides(self._group, reset)
        whole = [
            {key: x for key, x in each.items() if key in _PROMPTING} if isinstance(each, Mapping) else record["prompt"]
            for each, record in zip(prompts, records, strict=True)
        ]
        self.prompts = list(map(prompt_ids, [each.joiner for each in self.episodes], whole, self._observations))

    def play(self, request: Request, transcripts: Sequence[Transcript], batch_size: int) -> Iterator[Episode]:
        """Given the checked request for `prompts`, it gives an episode whenever that has gained something."""
        for each, ids, observation, first in zip(
            self.episodes, self.prompts, self._observations, transcripts, strict=True
        ):
            each.begin(observation, dataclasses.replace(first, prompt=ids))
        ends = [each.joiner.call_end for each in self.episodes if each.joiner.call_end is not None]
        request = dataclasses.replace(request, stops=request.stops | np.isin(np.arange(len(request.stops)), ends))
        return self.runner.beside([self._decode(request, batch_size)])

    def _decode(self, request: Request, batch_size: int) -> Iterator[Episode]:
        model, prompts, adapters = request.model, request.prompts, list(map(id, request.adapters))
        rows = min(batch_size, 1 << (len(prompts) - 1).bit_length())
        order = sorted(range(len(prompts)), key=lambda n: (adapters.index(adapters[n]), len(prompts[n]), prompts[n]))
        with advising("generating", default_device(), "lower batch_size or max_new_tokens", "quantise the model"):
            for _, alike in itertools.groupby(order, adapters.__getitem__):
                numbers = list(alike)
                bound = bind_rows(model, request.adapters[numbers[0]], rows)
                rules = Rules(request.sampling, request.stops[: vocabulary_size(model, bound)], np.uint32(request.seed))
                weights = lay_out(model, bound)
                for start in range(0, len(numbers), rows):
                    own = numbers[start : start + rows]
                    shapes = shapes_for(model, rows, len(prompts[own[-1]]), request.max_new_tokens, is_mixed=False)
                    decoder = TurnDecoder(model, bound, weights, shapes, rules, holders=self._group)
                    yield from decoder.converse([self.episodes[number] for number in own], self.runner)


def _as_record(prompt: Any) -> Mapping[str, Any]:
    """It is empty for a prompt that is no conversation."""
    if isinstance(prompt, Mapping):
        return {} if isinstance(prompt.get("prompt"), str) else prompt
    is_chat = isinstance(prompt, list | tuple) and all(isinstance(each, Mapping) for each in prompt)
    return {"prompt": list(prompt)} if is_chat else {}


class EpisodeStream(Stream):
    """Only its end shows that a turn calls no tool, so each comes whole. `messages` has those so far."""

    def __init__(self, episode: Episode, progress: Iterator[Episode]) -> None:
        self.finish_reason, self.reasoning, self.messages = None, None, []
        self._pieces = self._turns(episode, progress)

    def _turns(self, episode: Episode, progress: Any) -> Any:
        def unshown(count: int) -> Iterator[tuple[str, Any]]:
            for message in episode.exchange.messages[len(self.messages) : count]:
                self.messages.append(message)
                self.reasoning = message.get("reasoning_content")
                yield from [("reasoning", self.reasoning)] if self.reasoning else []
                if message is not last:
                    yield "message", message

        last = None
        try:
            for _ in progress:
                messages = episode.exchange.messages[:]  # Another thread adds to them.
                is_known = messages and ("tool_calls" in messages[-1] or messages[-1]["role"] != "assistant")
                yield from unshown(max(len(messages) - (not is_known), 0))
        finally:
            progress.close()
        answer, messages = episode.exchange.answer(), episode.exchange.messages
        last = None if "tool_calls" in messages[-1] else messages[-1]
        yield from unshown(len(messages))
        yield from [("text", answer.text)] if answer.text else []
        self.finish_reason = answer.finish_reason
