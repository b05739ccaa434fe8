"""Telling which of the fields that nothing reads could change what should be trained, and saying so."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from jaxlora.data.events import Log
from jaxlora.data.read.values import field_name
from jaxlora.errors import InputError


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A field with one of these words in its name says whether, or how much, to train on something.
_JUDGEMENTS = _words(
    "label mask masked weight score rating rated reward rank ranking margin advantage loss train trainable class "
    "sentiment correct correctness incorrect quality grade verdict vote upvote downvote thumb feedback preference "
    "preferred winner desirable accepted approved helpful helpfulness toxic toxicity flagged kto skip ignore exclude "
    "better safer"
)
# A field with one of these holds some of the exchange.
_CONTENTS = _words(
    "prompt instruction question query problem input context passage document history system message conversation "
    "text answer completion output response solution target chosen rejected reasoning thinking thought think cot "
    "rationale explanation tool function choice option image audio video kwarg "
    "aspect hypothesi premise claim evidence reply replie"
)
# A name that ends in one of these describes the record, whatever other words it has.
_METADATA = _words(
    "id uuid uid idx index hash url at time timestamp date created updated meta metadata source model version "
    "lang language len length count token usage signature"
)
_NEVER_METADATA = _words("label class mask weight loss image audio video better safer")  # As in label_id.
_ALSO_HARMLESS = _words("cache_control finish_reason stop_reason status logprobs")
_ROLE_KEYS = ("role", "from", "speaker", "type")


@functools.lru_cache(1024)
def words_in(key: str) -> list[str]:
    """The words of a field's name, in lower case and without a last "s"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    return [word if word.endswith("ss") else word.removesuffix("s") for word in re.findall("[a-z]+", spaced)]


def is_metadata(key: str) -> bool:
    words = words_in(key)
    if not _NEVER_METADATA.isdisjoint(words) or (field_name(key).endswith("_ids") and _CONTENTS & set(words)):
        return False
    return key in _ALSO_HARMLESS or not _METADATA.isdisjoint(words[-1:])


def is_judgement(key: str) -> bool:
    return not is_metadata(key) and not _JUDGEMENTS.isdisjoint(words_in(key))


def matters(key: str) -> bool:
    """Whether a record's field of this name could change what should be trained."""
    return is_judgement(key) or (not is_metadata(key) and not _CONTENTS.isdisjoint(words_in(key)))


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_media(key: str) -> bool:
    return bool(re.fullmatch(r"(image|audio|video)s?(_(url|path|file)s?)?|pixel_values", field_name(key)))


def refuse_media(key: str, value: Any) -> None:
    if not is_blank(value):
        raise InputError(
            f"The field {key!r} holds images, sound or video, which jaxlora cannot read for this model. An answer "
            "about them cannot be learnt without them. Remove those records or, if the text stands alone, the field."
        )


def report_field(log: Log, key: str, advice: str = "") -> None:
    """Warn, once, that a record's field is not read."""
    log.unused(key)
    advice = advice or (
        "Every record is trained alike, whatever it says. Filter the records by it first, or remove it."
        if is_judgement(key) or not matters(key)
        else "If it should be, name it in columns (--column) or merge it into a field that is read; if not, remove it."
    )
    log.warn(f"{log.where}: The field {key[:60]!r} is not read. {advice}", f"field {key}")


def report_keys(log: Log, keys: dict[str, Any], place: str, owner: str, advice: str = "") -> None:
    """Warn, once for each, of the `keys` of a message, a part or a call, unless they are empty or metadata."""
    for key, value in keys.items():
        if not is_blank(value):
            log.unused(f"{key} (of {owner})")
            if not is_metadata(key):
                text = f"{log.where}: Nothing reads the key {key[:60]!r} of {place}. {advice or 'Remove it.'}"
                log.warn(text, f"{key} of {owner}")


def repeats(value: Any, read: list[Any]) -> bool:
    """Whether `value` is a copy of the values that are `read`: some of their text, or all of it written out."""
    own, theirs = list(_texts(value)), list(_texts(read))
    if not own or not theirs:
        return value in read
    joined = "\n".join(theirs)
    return all(text in joined for text in own) or (len(own) == 1 < len(theirs) and all(t in own[0] for t in theirs))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if text := value.strip():
            yield text
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts([each for key, each in value.items() if key not in _ROLE_KEYS])
