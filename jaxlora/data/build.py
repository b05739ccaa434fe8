"""The pass from records to a data set: parse, render, tokenise, apply the length policy and count."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tqdm import tqdm

from jaxlora.data.dataset import EVENTS, Builder, Dataset, Origin
from jaxlora.data.encode import Encoder, Rendered
from jaxlora.data.records import Chat, Pair, Parser, Plain, Record, Tokens
from jaxlora.data.template import SetupFault
from jaxlora.data.tokenizer import Tokenizer
from jaxlora.errors import InputError

_CHUNK = 250_000  # Characters tokenised in one call. An encoding takes about a hundred bytes a token.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Every choice that affects the examples. `labels` is None for inputs to score or embed."""

    max_length: int | None
    overlong: str
    labels: str | None
    columns: dict[str, str]
    system: str | None
    chat: bool
    skip_bad: bool


class _Pending(NamedTuple):
    where: str
    record: Record
    sides: list[Rendered | Tokens]


def build(
    records: Iterable[tuple[str, Any]], tokenizer: Tokenizer | None, settings: Settings, *, progress: bool
) -> Dataset:
    """`records` yields (where, value); a value that could not be read is an InputError."""
    with (
        contextlib.closing(Builder()) as builder,
        ThreadPoolExecutor(1) as pool,
        tqdm(records, "Tokenising", unit=" records", delay=2, leave=False, disable=None if progress else True) as bar,
    ):
        work = _Pass(Encoder(tokenizer, settings.labels), settings, builder)
        # The tokenizer releases the GIL, so one chunk is tokenised while the next is rendered.
        waiting = None
        for chunk in work.chunks(bar):
            started = chunk, pool.submit(work.encoder.encode, [side for each in chunk for side in each.sides])
            if waiting:
                work.keep(waiting[0], waiting[1].result())
            waiting = started
        if waiting:
            work.keep(waiting[0], waiting[1].result())
        origin = Origin(dict(work.parser.seen), sorted(work.parser.unused), work.counts, work.first)
        return Dataset(builder.finish(work.kind or ("sft" if settings.labels else "inputs")), origin)


class _Pass:
    def __init__(self, encoder: Encoder, settings: Settings, builder: Builder) -> None:
        self.encoder, self.settings, self.builder = encoder, settings, builder
        self.parser = Parser(settings.columns, settings.system, settings.chat, settings.labels is not None)
        self.kind = ""
        self.first_format: type | None = None  # Of the first record with a prompt.
        self.counts = dict.fromkeys(EVENTS, 0)
        self.first: dict[str, str] = {}

    def count(self, event: str, where: str, times: int = 1) -> None:
        if times:
            self.counts[event] += times
            self.first.setdefault(event, where)

    def chunks(self, records: Iterable[tuple[str, Any]]) -> Iterator[list[_Pending]]:
        chunk, size = [], 0
        for where, value in records:
            try:
                chunk.append(self.prepare(where, value))
            except SetupFault as error:
                raise InputError(f"{where}: {error}") from error
            except InputError as error:
                if not self.settings.skip_bad:
                    skip = " To leave out bad records, pass skip_bad=True (--skip-bad)." if self.settings.labels else ""
                    raise InputError(f"{where}: {error}{skip}") from error
                self.count("bad_records", f"{where}: {error}")
                continue
            size += sum([len(side[0]) + 20 for side in chunk[-1].sides])
            if size >= _CHUNK:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def prepare(self, where: str, value: Any) -> _Pending:
        if isinstance(value, InputError):
            raise value
        record = self.parser.parse(value)
        kind = "inputs" if self.settings.labels is None else "sft" if record.pairs is None else "preference"
        if kind != (self.kind or kind):
            raise InputError(f"This is {kind} data, but the records before it are {self.kind} data. Keep them apart.")
        sides = [self.encoder.render(side) for side in record.sides]
        self.kind = kind
        texts = [side for side in sides if isinstance(side, Rendered)]
        if controls := [side.control for side in texts if side.control]:
            self.count("control_tokens", f"{controls[0]} in {where}")
        self.count("left_out", where, any([side.left_out for side in texts]))
        first = record.sides[0]
        self.count("no_prompt", where, kind == "preference" and isinstance(first, Plain) and not first.answer)
        if record.doubt:
            self.count(record.doubt, where)
        if kind != "inputs" and (isinstance(first, Chat) or (isinstance(first, Plain) and first.answer)):
            self.first_format = self.first_format or type(first)
            if type(first) is not self.first_format:
                self.count("mixed_formats", where)
        return _Pending(where, record, sides)

    def keep(self, chunk: list[_Pending], encoded: list[Tokens]) -> None:
        start = 0
        for where, record, sides in chunk:
            self.keep_one(where, record, encoded[start : (start := start + len(sides))])
        self.builder.flush()

    def keep_one(self, where: str, record: Record, whole: list[Tokens]) -> None:
        limit, sequences = self.settings.max_length, whole
        longest = max([len(ids) for ids, _ in whole])
        if limit is not None and longest > limit:
            if self.settings.overlong == "error":
                raise InputError(
                    f"{where}: The example has {longest:,} tokens, and max_length is {limit:,}. "
                    "Raise max_length, or set overlong to 'truncate' or 'drop'."
                )
            if self.settings.overlong == "drop":
                return self.count("too_long", where)
            sequences = [Tokens(ids[:limit], trained[:limit]) for ids, trained in whole]
        cut = sequences is not whole

        pairs: list[Pair] = []
        if record.pairs is not None:
            self.count("ties", where, record.ties)
            for pair in record.pairs:
                a, b, _ = pair
                if whole[a].ids == whole[b].ids:
                    self.count("identical_pairs", where)
                elif sequences[a].ids == sequences[b].ids or not all(1 in sequences[i].trained for i in (a, b)):
                    self.count("cut_pairs", where)
                else:
                    pairs.append(pair)
            if not pairs:
                return self.count("no_pairs", where)
            used = sorted({side for a, b, _ in pairs for side in (a, b)})
            sequences = [sequences[side] for side in used]
            pairs = [(used.index(a), used.index(b), margin) for a, b, margin in pairs]
        elif self.kind == "sft" and 1 not in sequences[0].trained:
            return self.count("no_labels", where)
        if cut:
            self.count("truncated", where)
        self.builder.add(self.kind, sequences, pairs)
