"""The pass from records to a data set: parse, render, tokenise, apply the length policy and count."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxlora.data.dataset import Builder, Dataset
from jaxlora.data.events import Log
from jaxlora.data.extras import Numbers, by_sequence, read_extras, without_extras
from jaxlora.data.images.marks import image_spans
from jaxlora.data.limits import CLASSES
from jaxlora.data.read import left_out
from jaxlora.data.read.shapes import KNOWN_FIELDS
from jaxlora.data.read.values import FieldFault, field_name, with_nested
from jaxlora.data.text.encode import LONG, Encoder, start_together
from jaxlora.data.text.parser import Parser
from jaxlora.data.text.pictured import TAG, ImageReader, for_rewards
from jaxlora.data.text.sides import Chat, Pair, Plain, Record, Rendered, Tokens
from jaxlora.data.text.tasks import TaskParser
from jaxlora.data.text.template import SetupFault
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.errors import InputError
from jaxlora.lora.chat_format import ChatFormat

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
    keep_reasoning: bool
    encoding: str | None
    text_as: str | None
    kind: str | None = None  # As in `KINDS`.
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Of a `datasets.ClassLabel` column.
    ending: str = "eos"  # As for `Encoder`, like the next.
    for_head: bool = False
    extras: tuple[str, ...] = ()
    reads_context: bool = False  # A prompt is read as in SFT data, with the fields that go with it there.


class _Pending(NamedTuple):
    where: str
    record: Record
    sides: list[Rendered | Tokens]
    extras: dict[str, Numbers]
    number: int = 0  # Its place among the records.


def build(
    records: Iterable[tuple[str, Any]], tokenizer: Tokenizer | None, settings: Settings, log: Log, *, progress: bool
) -> Dataset:
    """`records` yields (where, value); a value that could not be read is an InputError."""
    with (
        contextlib.closing(Builder(len(settings.extras))) as builder,
        ThreadPoolExecutor(1) as pool,
        tqdm(records, "Tokenising", unit=" records", delay=2, leave=False, disable=None if progress else True) as bar,
    ):
        work = _Pass(tokenizer, settings, builder, log)
        # The tokenizer releases the GIL, so one chunk is tokenised while the next is rendered.
        waiting = None
        for chunk in work.chunks(work.images.ahead(bar)):
            started = chunk, pool.submit(work.encoder.encode, [side for each in chunk for side in each.sides])
            if waiting:
                work.keep(waiting[0], waiting[1].result())
            waiting = started
        if waiting:
            work.keep(waiting[0], waiting[1].result())
        work.finish()
        origin = dataclasses.replace(log.origin(dict(work.parser.seen)), classes=list(work.classes), pieces=work.pieces)
        origin = dataclasses.replace(origin, extras=work.units, dropped=sorted(work.dropped))
        if work.images.were_named:
            origin.prompts["images"] = True
        if settings.ending != "eos":
            origin.prompts["ending"] = settings.ending
        return Dataset(builder.finish(work.kind or settings.kind or ("sft" if settings.labels else "inputs")), origin)


class _Pass:
    def __init__(self, tokenizer: Tokenizer | None, settings: Settings, builder: Builder, log: Log) -> None:
        self.tokenizer, self.settings, self.builder, self.log = tokenizer, settings, builder, log
        needed = None if settings.overlong == "split" or settings.extras else settings.max_length
        self.encoder = Encoder(
            tokenizer, settings.labels, needed, settings.keep_reasoning, log, settings.ending, settings.for_head
        )
        trained = tokenizer.format if tokenizer else ChatFormat()
        named = {name: column for name, column in settings.columns.items() if name not in ("image", "images")}
        image_column = settings.columns.get("image", settings.columns.get("images"))
        reads_images = tokenizer is not None and tokenizer.reads_images
        self.images = ImageReader(
            tokenizer.image_processor if tokenizer and reads_images else None,
            log,
            image_column,
            skips=settings.skip_bad,
        )
        columns, for_training = TaskParser.columns_for_parser(settings.kind, named), settings.labels is not None
        self.parser = Parser(columns, settings.system, settings.chat, for_training, log, trained, self.images)
        self.reader = (
            TaskParser(settings.kind, named, settings.class_names, self.parser, settings.reads_context)
            if settings.kind
            else self.parser
        )
        self.nested = [column for column in named.values() if "." in column]
        self.records_of: Counter[str] = Counter()  # By their kind, whether they are kept or not.
        self.classes: dict[str, int] = {}
        self.choices = left_out.Choices(settings.columns)
        self.pieces: list[list[int]] = []
        self.dropped: list[int] = []
        self.units: dict[str, str] = {}  # Whether each extra is for a "sequence" or for each "label".
        self.count = log.count
        self.unknown_id = tokenizer and tokenizer.unknown_id
        self.kind = ""
        self.first_format: type | None = None  # Of the first record with a prompt.

    def chunks(self, records: Iterable[tuple[str, Any]]) -> Iterator[list[_Pending]]:
        chunk, size = [], 0
        for number, (where, value) in enumerate(records):
            try:
                chunk.append(self.prepare(where, value)._replace(number=number))
            except (SetupFault, FieldFault) as error:
                raise InputError(f"{where}: {error}") from error
            except InputError as error:
                if not self.settings.skip_bad:
                    can_skip = (self.settings.labels or self.settings.kind) and len(self.records_of) < 2
                    skip = " To leave out bad records, pass skip_bad=True (--skip-bad)." if can_skip else ""
                    raise InputError(f"{where}: {error}{skip}") from error
                self.count("bad_records", f"{where}: {error}")
                self.dropped.append(number)
                continue
            size += sum([len(side[0]) + 20 for side in chunk[-1].sides])
            if size >= _CHUNK:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def finish(self) -> None:
        self.reader.finish()
        self.choices.finish()
        for kind, count in self.records_of.items():
            if self.kind and count > self.records_of[self.kind]:
                raise InputError(f"The first record is {self.kind} data, but most are {kind} data. Keep them apart.")

    def prepare(self, where: str, value: Any) -> _Pending:
        if isinstance(value, InputError):
            raise value
        self.log.where = where
        if extras := read_extras(value, self.settings.extras):
            self.check_units(extras)
            value = value if self.settings.kind else without_extras(value, self.settings.extras)
        if self.nested and isinstance(value, dict):
            value = with_nested(value, self.nested, keep=self.settings.kind == "prompts")
        if self.settings.labels and isinstance(value, dict) and not self.settings.kind:
            self.choices.add(where, value)
        is_image_alone = self.images.listed.sources and KNOWN_FIELDS.isdisjoint(map(field_name, value))
        if is_image_alone and not (self.settings.labels or self.parser.columns):
            value = value | {"text": TAG * len(self.images.listed.sources)}
        record = self.reader.parse(value)
        self.images.report_others(value)
        if record.fields and self.images.pictures:
            record = record._replace(fields=for_rewards(record.fields))
        if self.settings.labels and self.parser.shape.form == "text" and self.parser.shape.unused:
            left_out.refuse_unread_turns(value, self.parser.shape.unused)
        kind = "inputs" if self.settings.labels is None else "sft" if record.pairs is None else "preference"
        kind = self.settings.kind or kind
        self.records_of[kind] += 1
        if kind != (self.kind or kind):
            raise InputError(f"This is {kind} data, but the records before it are {self.kind} data. Keep them apart.")
        sides = self.encoder.render(record.sides, alone=kind == "sft")
        if self.settings.ending == "none" and isinstance(sides[0], Rendered) and not sides[0].text.strip():
            raise InputError("The text is empty, so there is nothing to classify. Fill it in.")
        self.kind = kind
        if controls := [side.control for side in sides if isinstance(side, Rendered) and side.control]:
            self.count("control_tokens", f"{controls[0]} in {where}")
        first = record.sides[0]
        if isinstance(first, Chat):
            own = first.messages[0]["content"] if first.messages[0]["role"] == "system" else None
            self.log.prompted("chat", system=self.settings.system or own, variables=first.variables)
        else:  # Text with control tokens in it may be a conversation that the user wrote out.
            self.log.prompted("plain" if isinstance(first, Plain) and not controls else "other")
        if kind == "preference" and isinstance(first, Plain) and not first.answer:
            self.count("no_prompt", where)
        if kind != "inputs" and (isinstance(first, Chat) or (isinstance(first, Plain) and first.answer)):
            self.first_format = self.first_format or type(first)
            if type(first) is not self.first_format:
                self.count("mixed_formats", where)
        return _Pending(where, record, sides, extras)

    def check_units(self, extras: dict[str, Numbers]) -> None:
        for name, numbers in extras.items():
            unit = "label" if isinstance(numbers, np.ndarray) else "sequence"
            if unit == "label" and self.settings.labels is None:
                raise FieldFault(f"The field {name!r} is a list, and no token of this data is a label. Give a number.")
            if self.units.setdefault(name, unit) != unit:
                raise FieldFault(f"The field {name!r} is a number in some records and a list in others. Use one form.")

    def keep(self, chunk: list[_Pending], encoded: list[Tokens]) -> None:
        start = 0
        for where, record, sides, numbers, place in chunk:
            whole, first = encoded[start : (start := start + len(sides))], self.builder.count
            if record.pairs is not None and self.settings.labels != "all":
                start_together(sides, whole)
            try:
                extras = [by_sequence(name, each, whole) for name, each in numbers.items()]
                if isinstance(sides[0], Rendered) and sides[0].pictures and not record.fields:
                    self.check_cuts(whole)
            except InputError as error:
                if not self.settings.skip_bad:
                    raise InputError(f"{where}: {error}") from error
                self.count("bad_records", f"{where}: {error}")
                self.dropped.append(place)
                continue
            # In runs of version 2, each copy of a conversation is an example.
            if record.pairs is not None or (self.kind == "sft" and not self.settings.for_head):
                self.keep_one(where, record, sides, whole, extras)
            else:
                for number, (side, sequence) in enumerate(zip(sides, whole, strict=True)):
                    own = record._replace(marks=record.marks[number : number + 1]) if record.marks else record
                    self.keep_one(where, own, [side], [sequence], [[each[number]] for each in extras])
            if self.builder.count > first + 1:
                self.pieces.append([first, self.builder.count - first])
            elif self.builder.count == first:
                self.dropped.append(place)
        self.builder.flush()

    def check_cuts(self, whole: list[Tokens]) -> None:
        """Refuse to cut through an image, to cut one off an input, or to train a piece of an answer without it."""
        limit, overlong = self.settings.max_length, self.settings.overlong
        if limit is None or overlong not in ("truncate", "split") or self.tokenizer is None:
            return
        for ids, _ in whole:
            for picture, start, end in image_spans(ids, self.tokenizer.token_id) if len(ids) > limit else ():
                if overlong == "split" or (limit < end and (start < limit or not self.settings.labels)):
                    how = "cannot be split" if overlong == "split" else "would lose some or all of an image"
                    drop = ", or set overlong to 'drop'" * bool(self.settings.labels or self.settings.kind)
                    raise InputError(
                        f"The example has {len(ids):,} tokens, of which one image takes {picture.tokens:,}. At a "
                        f"max_length of {limit:,} it {how}. Raise max_length, lower max_image_tokens "
                        f"(--max-image-tokens){drop}."
                    )

    def keep_one(
        self,
        where: str,
        record: Record,
        sides: list[Rendered | Tokens],
        whole: list[Tokens],
        extras: list[list[Numbers]],
    ) -> None:
        if self.unknown_id is not None and isinstance(sides[0], Rendered):
            self.count("unknown_tokens", where, any(self.unknown_id in ids for ids, _ in whole))
        limit, overlong, sequences = self.settings.max_length, self.settings.overlong, whole
        longest = max([len(ids) for ids, _ in whole])
        if limit is not None and longest > limit:
            if overlong == "drop" or (overlong == "truncate" and record.fields):  # A prompt needs its end.
                return self.count("too_long", where)
            if overlong == "split" and record.pairs is None:
                for number, sequence in enumerate(whole):
                    self.keep_pieces(where, sequence, limit, [each[number] for each in extras])
                return None
            if overlong != "truncate":
                partly_read = any(isinstance(side, Rendered) and len(side.text) > LONG for side in sides)
                raise InputError(
                    f"{where}: The example has {'at least ' * partly_read}{longest:,} tokens, and max_length is "
                    f"{limit:,}. {'A pair is compared whole, so it cannot be split. ' * (overlong == 'split')}"
                    "Raise max_length, or set overlong to 'truncate' or 'drop'."
                )
            sequences = [Tokens(ids[:limit], trained[:limit]) for ids, trained in whole]
        cut = sequences is not whole

        pairs: list[Pair] = []
        used = list(range(len(sequences)))
        if record.pairs is not None:
            self.count("ties", where, record.ties)
            for pair in record.pairs:
                a, b, _ = pair
                if whole[a].ids == whole[b].ids and (not cut or sides[a][0] == sides[b][0]):
                    self.count("identical_pairs", where)
                elif sequences[a].ids == sequences[b].ids or not all(1 in sequences[i].trained for i in (a, b)):
                    self.count("cut_pairs", where)
                else:
                    pairs.append(pair)
            if not pairs:
                return self.count("no_pairs", where)
            used = sorted({side for a, b, _ in pairs for side in (a, b)})
            pairs = [(used.index(a), used.index(b), margin) for a, b, margin in pairs]
        elif self.kind in ("sft", "unpaired") and not (used := [n for n in used if 1 in sequences[n].trained]):
            return self.count("no_labels", where)
        elif record.marks:
            mark = record.marks[0]
            pairs = [(0, 0, self.classes.setdefault(mark, len(self.classes)) if isinstance(mark, str) else mark)]
            if len(self.classes) > CLASSES:
                raise InputError(f"{where}: There are over {CLASSES:,} classes. Check that the label names a class.")
        elif record.fields:
            self.builder.fields.append(record.fields)
        if cut:
            self.count("truncated", where)
        self.builder.add(self.kind, [sequences[n] for n in used], pairs, [[each[n] for n in used] for each in extras])

    def keep_pieces(self, where: str, whole: Tokens, limit: int, extras: list[Numbers]) -> None:
        """Keep a long sequence as examples of at most `limit` tokens, in exactly one of which each label is a label.

        The first token of an example is never predicted, so each piece repeats the last token of the one before.
        A BOS is repeated too, because many models are lost without it.
        """
        ids, trained = whole
        if 1 not in trained:
            return self.count("no_labels", where)
        bos = self.tokenizer.missing_start([]) if self.tokenizer else []
        if ids[: len(bos)] != bos or len(bos) + 2 > limit:
            bos = []
        pieces = [Tokens(ids[:limit], trained[:limit])]
        step = limit - len(bos) - 1
        for start in range(limit, len(ids), step):
            labels = bytearray(len(bos) + 1) + trained[start : start + step]
            pieces.append(Tokens(bos + ids[start - 1 : start + step], labels))
        for piece in pieces:
            if 1 in piece.trained:
                self.builder.add(self.kind, [piece], [], [[each] for each in extras])
                extras = [x[piece.trained.count(1) :] if isinstance(x, np.ndarray) else x for x in extras]
        self.count("split", where)
        self.count("split_answers", where, trained.find(0, 1) > 0 and trained.find(1, limit) > 0)
