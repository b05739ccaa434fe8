"""The forms that a sequence takes on its way from a record to tokens."""

from typing import Any, NamedTuple

from jaxlora.data.images.picture import Picture
from jaxlora.data.text.template import Message


class Plain(NamedTuple):
    text: str
    answer: int  # The character at which labels start.


class Chat(NamedTuple):
    messages: list[Message]
    answer: int  # The assistant's messages from this one on are labels.
    tools: Any
    variables: dict[str, Any] | None  # The record's chat_template_kwargs.


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # The characters that are labels.
    plain: bool  # No template has written its BOS and EOS.
    control: str | None  # A control token that the record's own text holds.
    cut: int = 0  # If not 0, the text before this character and the rest are tokenised apart.
    pictures: tuple[Picture, ...] = ()  # In order. The text has one image token for each of their tiles.


class Tokens(NamedTuple):
    ids: list[int]
    trained: bytearray  # 1 for each token that is a label.


Side = Plain | Chat | Tokens
Pair = tuple[int, int, float]  # The chosen side, the rejected side and the margin.


class Fields(NamedTuple):
    """What rewards are told of a prompt."""

    prompt: Any  # As the record gives it: text, messages or token ids.
    context: dict[str, Any]  # A record with the whole prompt as the model reads it, which only lacks an answer.
    others: dict[str, Any]  # The record's other fields.
    where: str = ""  # Its place in its source.


class Record(NamedTuple):
    sides: list[Side]
    pairs: list[Pair] | None = None  # None unless this is preference data.
    ties: int = 0
    marks: list[bool] | list[str] | None = None  # For each side, whether it is a good answer, or its class.
    fields: Fields | None = None
