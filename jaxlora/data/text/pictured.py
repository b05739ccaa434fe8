"""Finding a record's images, and the place of each in its text."""

import collections
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.images import marks
from jaxlora.data.images.originals import is_pillow_image, read_original
from jaxlora.data.images.picture import Picture, make_picture
from jaxlora.data.images.processors import Processor
from jaxlora.data.read.paths import IMAGE_NAME
from jaxlora.data.read.shapes import IMAGE_FIELDS, KNOWN_FIELDS
from jaxlora.data.read.unread import is_blank, report_field, words_in
from jaxlora.data.read.values import FieldFault, decoded, field_name, look_up
from jaxlora.data.text.messages import IMAGES
from jaxlora.data.text.sides import Chat, Fields, Plain, Side
from jaxlora.errors import InputError

TAG = "<image>"
_THREADS = min(os.cpu_count() or 1, 8)
_MOST = 1000  # Images in one record.
_LOOKED_AT = 100  # The first records, in which other fields are searched for images.


@dataclasses.dataclass
class Listed:
    """The images of a record's own field, which are read while earlier records are tokenised."""

    file: Path | None = None
    field: str | None = None
    sources: list[Any] = dataclasses.field(default_factory=list)
    fault: InputError | None = None


class ImageReader:
    """`processor` gives the model's, or refuses. It is None for a model that reads no images.

    `column` is the user's name for the field that has them.
    """

    def __init__(
        self, processor: Callable[[], Processor] | None, log: Log, column: str | None = None, *, skips: bool = False
    ) -> None:
        self._processor, self._log, self._column, self._skips = processor, log, column, skips
        if column and not processor:
            raise InputError(f"columns names the images {column!r}, and jaxlora reads no images for this model.")
        self.listed = Listed()  # Of the record that is being read, as are the `pictures`.
        self.pictures: list[Picture] = []
        self.were_named = False  # Whether any record named an image, even one that was then left out.
        self._has_images, self._count = False, 0
        self._first_without = ""  # The first record that has a place for an image, and no image.

    def ahead(self, records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """`records` without their field of images, which is `listed` while each is read."""
        if not self._processor:
            yield from records
            return
        waiting: collections.deque[tuple[str, Any, Listed]] = collections.deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for where, value in records:
                value, listed = self.split(value)
                self.were_named |= bool(listed.sources)
                listed.sources = [
                    # Pillow's images are not safe to read from two threads, and records may share one.
                    each
                    if is_pillow_image(each) or isinstance(each, Picture)
                    else pool.submit(read_original, each, listed.file and listed.file.parent, str(listed.field))
                    for each in listed.sources
                ]
                waiting.append((where, value, listed))
                while waiting and (len(waiting) > 2 * _THREADS or not waiting[0][2].sources):
                    where, value, self.listed = waiting.popleft()
                    yield where, value
            for where, value, self.listed in waiting:
                yield where, value

    def split(self, value: Any) -> tuple[Any, Listed]:
        file = self._log.file
        if not (self._processor and isinstance(value, dict)):
            return value, Listed(file)
        # Beside its images, a folder in the Hub's layout has a metadata file that names each under file_name.
        names = (*IMAGE_FIELDS, *["file_name", "file_names"] * bool(file and file.name.startswith("metadata.")))
        keys = {field_name(key): key for key in value}
        if not (found := [name for name in (self._column, *names) if name in keys]) and not self._column:
            return value, Listed(file)
        given = {name: value[keys[name]] for name in found}
        rest = {key: each for key, each in value.items() if field_name(key) not in found}
        if self._column:
            given = {self._column: given.get(self._column, look_up(value, self._column.split(".")))}
        filled = {name: each for name, each in given.items() if not _is_absent(each)}
        name = next(iter(filled or given))
        for other in filled.keys() - {name}:
            self._log.unused(keys[other])
        items = decoded(filled.get(name, []))
        sources = [each for each in items if not _is_absent(each)] if isinstance(items, list) else [items]
        listed = Listed(file, keys.get(name, name), sources)
        if {"image", "images"} <= filled.keys():
            listed.fault = FieldFault(
                "Both 'image' and 'images' hold images. Choose one, as in columns={'image': NAME}."
            )
        elif len(sources) > _MOST or any(isinstance(each, list) for each in sources):
            fault = f"The field {name!r} must hold up to {_MOST:,} images. Make an array one with PIL.Image.fromarray."
            listed.fault = InputError(fault)
        return rest, dataclasses.replace(listed, sources=[]) if listed.fault else listed

    def report_others(self, value: Any) -> None:
        """Warn of a field that seems to hold the images of a record which has none."""
        self._count += 1
        if self._processor and self._count <= _LOOKED_AT and isinstance(value, dict) and not self.pictures:
            for key, each in value.items():
                if field_name(key) not in KNOWN_FIELDS and _seems_an_image(str(key), each):
                    advice = f"If it holds images, pass columns={{'image': {key!r}}} (--column image={key})."
                    report_field(self._log, str(key), advice)

    def placed(self, sides: list[Side]) -> list[Side]:
        """`sides` with a mark wherever an image goes. Their pictures stay loaded until the next record is read."""
        listed, self.pictures = self.listed, []
        if listed.fault:
            raise listed.fault
        messages = [
            message for side in sides if isinstance(side, Chat) for message in side.messages if len(message) > 2
        ]
        has_parts = any(IMAGES in message for message in messages)
        if not self._processor:
            if has_parts:
                raise InputError(
                    "A message holds an image, and only text can be trained on this model. Remove the part, or use a "
                    "model whose images jaxlora reads."
                )
            return sides
        if not (listed.sources or has_parts or any(_beside(message) for message in messages)):
            return self._without_images(sides)
        self._has_images = self.were_named = True
        given = [self._picture(each, str(listed.field)) for each in listed.sources]
        return [self._placed(side, given) for side in sides]

    def _without_images(self, sides: list[Side]) -> list[Side]:
        """Text may speak of the tag. Among records with images, it shows that one is missing."""
        if any(TAG in text for side in sides for text in _prompting(side)):
            if self._has_images or self.listed.field:
                raise InputError(_miscounted(1, 0, self.listed.field))
            self._first_without = self._first_without or self._log.where
        return sides

    def finish(self) -> None:
        """Refuse what only all the records together can show."""
        if self._first_without and self._has_images and not self._skips:
            raise InputError(f"{self._first_without}: {_miscounted(1, 0, None)}")
        if self._first_without:
            self._log.warn(
                f"{self._first_without}: The text holds {TAG} and the record has no image, so the tag is read as text. "
                "If a field has the images, name it, as in columns={'image': NAME} (--column image=NAME)."
            )
        if self._column and not self._has_images:
            raise InputError(f"The field {self._column!r}, which columns names, holds no image in any record.")

    def _picture(self, source: Any, field: str) -> Picture:
        assert self._processor is not None
        processor, file = self._processor(), self.listed.file
        source = source.result() if isinstance(source, Future) else source
        source = source.original if isinstance(source, Picture) else source
        self.pictures.append(make_picture(read_original(source, file and file.parent, field), processor))
        return self.pictures[-1]

    def _placed(self, side: Side, given: list[Picture]) -> Side:
        if not isinstance(side, Chat | Plain):
            raise InputError("The record has images, and token ids cannot say where they go. Give it as text.")
        assert self._processor is not None
        processor, texts = self._processor(), _prompting(side)
        inline = [each.get(IMAGES, []) for each in side.messages] if isinstance(side, Chat) else [[]]
        beside = [_beside(each) for each in side.messages] if isinstance(side, Chat) else [[]]
        # Where parts say where all the images go, the tag is only text, unless it is the model's own.
        parts = [source for sources in inline for source in sources]
        is_tagged = not parts or sum(source is None for source in parts) < len(given)
        tags = {processor.written, processor.placeholder, marks.SLOT, *[TAG] * is_tagged}
        slot = re.compile("|".join(map(re.escape, sorted(tags, key=len, reverse=True))))
        if not any(map(slot.search, texts)) and given:
            first = 0 if isinstance(side, Plain) else _first_question(side)
            texts[first] = processor.placeholder * len(given) + texts[first]

        wanted: list[Any] = []  # For each slot its own image, its number among those given, or None for the next.
        for number, (own, others) in enumerate(zip(inline, beside, strict=True)):
            if others and not slot.search(texts[number]):
                texts[number] = processor.placeholder * len(others) + texts[number]
            parted, rest = iter(own), iter(others)
            wanted += [next(parted if each == marks.SLOT else rest, None) for each in slot.findall(texts[number])]
            if left := len(list(rest)):
                raise InputError(_miscounted(len(others) - left, len(others), "images"))
        found = iter(self._chosen(wanted, given))
        texts = [slot.sub(lambda _: marks.mark(next(found)), text) for text in texts]

        if isinstance(side, Plain):
            side = Plain(texts[0] + side.text[side.answer :], len(texts[0])) if side.answer else Plain(texts[0], 0)
            written = [side.text]
        else:
            messages = [
                message
                if message["role"] == "assistant"
                else {key: each for key, each in message.items() if key not in (IMAGES, "image", "images")}
                | {"content": text}
                for message, text in zip(side.messages, texts, strict=True)
            ]
            side, written = side._replace(messages=messages), [message["content"] for message in messages]
        for token in (processor.placeholder, processor.token):
            if any(token in text for text in written):
                raise InputError(f"The text holds {token}, the model's own token for images, out of place. Remove it.")
        return side

    def _chosen(self, wanted: list[Any], given: list[Picture]) -> list[Picture]:
        """The picture of each slot. Every one of those `given` must be used."""
        open_slots = sum(source is None for source in wanted)
        numbers = {source for source in wanted if type(source) is int}
        if open_slots > len(given) or (open_slots and open_slots < len(given)) or not numbers <= {*range(len(given))}:
            raise InputError(_miscounted(max(open_slots, max(numbers, default=-1) + 1), len(given), self.listed.field))
        rest = iter(given)
        found = [
            next(rest) if each is None else given[each] if type(each) is int else self._picture(each, "content")
            for each in wanted
        ]
        if unused := set(given) - set(found):
            raise InputError(_miscounted(len(given) - len(unused), len(given), self.listed.field))
        return found


def _seems_an_image(key: str, value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, str):
        is_named = not {"img", "photo", "picture", "screenshot", "figure", "png", "jpg"}.isdisjoint(words_in(key))
        return is_named or value.startswith("data:image/") or bool(IMAGE_NAME.fullmatch(value[-20:]))
    return is_pillow_image(value) or (isinstance(value, dict) and bool(value.keys() & {"bytes", "path"}))


def _is_absent(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return is_blank(value.strip() if isinstance(value, str) else value)


def _beside(message: Mapping[str, Any]) -> list[Any]:
    """The images that a message lists beside its content, as Ollama's do."""
    found = None if message["role"] == "assistant" else message.get("images") or message.get("image")
    return found if isinstance(found, list) else [found] * (not is_blank(found))


def _prompting(side: Side) -> list[str]:
    """The texts in which an image may stand: one for each message, or the prompt of a plain text."""
    if isinstance(side, Chat):
        return ["" if message["role"] == "assistant" else message["content"] for message in side.messages]
    return [side.text[: side.answer or None]] if isinstance(side, Plain) else []


def _first_question(side: Chat) -> int:
    for number, message in enumerate(side.messages):
        if message["role"] == "user":
            return number
    raise InputError("The record has images, and no message from the user to put them in. Add one.")


def _miscounted(places: int, images: int, field: str | None) -> str:
    held = f"the field {field!r} has {images or 'none'}" if field else "the record has none"
    return (
        f"The text has {places} place{'s' * (places != 1)} for an image, and {held}. Give an image for each {TAG} or "
        "part of type 'image', in the same order."
    )


def for_rewards(fields: Fields) -> Fields:
    """`fields` without marks, as a record with `images` that can be read again."""
    prompt = fields.context.get("prompt") or ""
    pictures = list(marks.marked([prompt] if isinstance(prompt, str) else [each["content"] for each in prompt]))
    if not pictures:
        return fields

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return marks.replaced(value, lambda _: TAG)
        return [marks.as_parts(each) if marks.SLOT in each["content"] else each for each in value]

    context = fields.context | {"prompt": plain(prompt), "images": pictures}
    return Fields(plain(fields.prompt), context, fields.others | {"images": pictures}, fields.where)
