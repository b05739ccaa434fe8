"""How a chat template marks an assistant's reasoning, and parting what a model wrote into reasoning and answer."""

import re
from typing import NamedTuple

from jaxlora.data.read.values import common_start

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_BEGUN_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")
_NEAR = 80  # Characters before an answer in which a tag can belong to its header.


class Markup(NamedTuple):
    """A turn is `opening`, its reasoning, `closing` and its answer, or else `lead` and its answer."""

    opening: str
    closing: str
    lead: str = ""

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        """The tag at which reasoning ends. In a format with channels, the header of the answer follows it."""
        return found[0] if (found := _TAG.search(self.closing)) else self.closing.strip()

    def around(self, thought: str) -> str:
        return self.opening + thought + self.closing

    def tags_before(self, text: str, place: int | None = None) -> str:
        """The opening, the closing or the empty pair of them that `text` has just before `place`, if any."""
        place = len(text) if place is None else place
        start, end = re.escape(self.start), re.escape(self.end)
        # A channel's closing also ends other messages, so it counts only after its opening.
        pattern = rf"{start}\s*({end}\s*)?\Z" + ("" if self.lead else rf"|{end}\s*\Z")
        return found[0] if (found := re.search(pattern, text[max(place - _NEAR, 0) : place])) else ""

    def split(self, text: str, *, is_open: bool = False) -> tuple[str | None, str | None]:
        """The reasoning that a turn starts with, and the rest. One is None if it has not begun."""
        bare = text.lstrip()
        if not (is_open or bare.startswith((self.start, self.end))):
            return None, text.removeprefix(self.lead)
        thought, tag, rest = bare.removeprefix(self.start).partition(self.end)
        if not tag:
            return thought.strip(), None
        header = self.closing.partition(self.end)[2].removesuffix(self.lead).strip()
        if (header + self.lead).startswith(rest := rest.lstrip()):
            return thought.strip(), ""
        return thought.strip(), rest.removeprefix(header).removeprefix(self.lead)

    def may_become_a_tag(self, text: str) -> bool:
        """Whether the start of a turn is too short to tell if it has reasoning."""
        return any(tag.startswith(text.lstrip()) for tag in (self.start, self.end, self.lead.strip()))


THINK = Markup("<think>\n", "\n</think>\n\n")
# A template may show these in no conversation that can be made up, since it only removes them.
PAIRS = (THINK, Markup("<|channel>thought\n", "\n<channel|>"))


def shared_header(texts: list[str]) -> str:
    """What `texts` start with, short of a tag that they go on to spell differently."""
    common = common_start(texts)
    return common if common in texts else _BEGUN_TAG.sub("", common)
