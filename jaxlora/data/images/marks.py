"""Pictures on their way through text. A message holds a mark for each, and a rendered text a token for each tile."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxlora.data.images.picture import Picture, picture_of
from jaxlora.errors import InputError

SLOT = "\ufdd3"  # A Unicode noncharacter. Alone, it is the place of an image that is not read yet.
MARK = re.compile(f"{SLOT}(-\\d{{1,10}})\ufdd4")
TokenId = Callable[[str], int | None]


def mark(picture: Picture) -> str:
    return f"{SLOT}{picture.id}\ufdd4"


def marked(texts: Iterable[Any]) -> tuple[Picture, ...]:
    """The picture of each mark in `texts`."""
    found = (MARK.findall(text) for text in texts if isinstance(text, str) and SLOT in text)
    return tuple(picture_of(int(number)) for numbers in found for number in numbers)


def replaced(text: str, by: Callable[[Picture], str]) -> str:
    return MARK.sub(lambda match: by(picture_of(int(match[1]))), text)


def as_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """`message` with its content as a list of texts and images."""
    if not isinstance(content := message.get("content"), str):
        return dict(message)
    pieces = enumerate(MARK.split(content))
    parts = [{"type": "image"} if n % 2 else {"type": "text", "text": piece} for n, piece in pieces if piece]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def expanded(text: str, pictures: Sequence[Picture]) -> str:
    """What a template wrote, with the processor's text for each of the `pictures`."""
    first, *rest = text.split(pictures[0].processor.placeholder)
    if len(rest) != len(pictures):
        raise InputError(
            f"The chat template writes {len(rest)} images for {len(pictures)}. Put the images in the user's messages, "
            "and take the model's own image token out of any other text."
        )
    return first + "".join(
        picture.processor.text(picture.original.size) + after for picture, after in zip(pictures, rest, strict=True)
    )


def expanded_plain(text: str) -> str:
    """A text that goes through no template, with the processor's text for each of its marks."""
    pictures = marked([text])
    return expanded(replaced(text, lambda each: each.processor.written), pictures) if pictures else text


def filled(
    ids: list[int], trained: bytearray, pictures: Sequence[Picture], token_id: TokenId
) -> tuple[list[int], bytearray]:
    """The tokens of an expanded text, with each tile at its length and under its picture's id. None is a label."""
    token, start = token_id(pictures[0].processor.token), 0
    tiles = [(picture.id, rows * columns) for picture in pictures for rows, columns in picture.grids]
    places = [place for place, each in enumerate(ids) if each == token]
    if len(places) > len(tiles):
        raise InputError(f"The text holds {pictures[0].processor.token}, which only an image may fill. Remove it.")
    whole: list[int] = []
    labels = bytearray()
    for place, (number, count) in zip(places, tiles, strict=False):  # A text may be only the start of a conversation.
        whole += ids[start:place] + [number] * count
        labels += trained[start:place] + bytes(count)
        start = place + 1
    whole, labels = whole + ids[start:], labels + trained[start:]
    for _, start, end in image_spans(whole, token_id):
        labels[start:end] = bytes(end - start)
    return whole, labels


def image_spans(ids: Sequence[int], token_id: TokenId) -> Iterator[tuple[Picture, int, int]]:
    """Each image among `ids` with its start and end, which take in the tokens around and between its tiles."""
    places, done, end = [place for place, each in enumerate(ids) if each < 0], 0, 0
    while done < len(places):
        picture, first = picture_of(ids[places[done]]), places[done]
        opening, closing = token_id(picture.processor.opening), token_id(picture.processor.closing)
        start = next((place for place in range(first - 1, end - 1, -1) if ids[place] == opening), first)
        done = min(done + picture.tokens, len(places))
        end = places[done - 1] + 1
        end += end < len(ids) and ids[end] == closing
        yield picture, start, end
