"""What happened while a source was read: the events that are counted, and the warnings that are given once."""

import dataclasses
from pathlib import Path
from typing import Any

EVENTS = {
    "bad_records": "Bad records skipped",
    "truncated": "Examples cut to max_length",
    "too_long": "Examples dropped as longer than max_length",
    "no_labels": "Examples dropped with no label, or none within max_length",
    "no_pairs": "Examples dropped with no pair left",
    "identical_pairs": "Pairs dropped as identical",
    "cut_pairs": "Pairs dropped as max_length left no difference or no label",
    "ties": "Tied pairs left out",
    "control_tokens": "Records whose text holds control tokens, which are read as the real thing",
    "no_prompt": "Preference records with no prompt field and no shared start",
    "left_out": "Records whose system prompt, tools or other context the chat template leaves out",
    "no_answer": "Records read as a prompt alone, since no other field holds a known answer",
    "messages_as_text": "Records with messages written out as a prompt's or an answer's text, and read as that text",
    "mixed_formats": "Records that differ from the first in using the chat template; chat=True applies it to all",
    "lost_reasoning": "Records whose reasoning is not all trained",
    "lost_text": "Records whose answers are not all trained",
    "unknown_tokens": "Examples with characters that the tokenizer lacks, which become its unknown token",
    "empty_answers": "Records with an empty assistant turn, which teaches the model to say nothing",
    "ignored_masks": "Records whose masked turns are trained all the same, because labels is 'all'",
    "null_arguments": "Records with a tool argument that is trained as null",
    "padded_tools": "Records whose tools were padded with nulls, as Arrow pads them; the padding is removed",
    "odd_arguments": "Records with tool arguments that are not an object, and are trained as they stand",
    "answered_prompts": "Conversations whose last answer is left out of the prompt",
    "split": "Examples split into pieces of max_length",
    "split_answers": "Examples split so that some of an answer is trained without its prompt",
    "split_turns": "Conversations with turns that are trained in a copy that ends there, as they are generated",
    "kept_reasoning": "Records with reasoning that is trained though the chat template would leave it out",
    "reprompted": "Records whose answer is put after the prompt that generation starts from",
}
REWRITTEN = ("kept_reasoning", "reprompted", "split_turns")  # Records that are not left as the template writes them.
# An option asks for just these, so they are no cause for a warning.
_ASKED_FOR = (*REWRITTEN, "split", "answered_prompts")
_MOST_NOTES = 50


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What happened while the source was read. It is kept with cached tokens, so that a second load says the same."""

    shapes: dict[str, int]  # Records of each shape.
    unused_fields: list[str]
    counts: dict[str, int]  # By the keys of EVENTS.
    first: dict[str, str]  # Where each of those first happened.
    notes: list[str] = dataclasses.field(default_factory=list)  # Warnings about files and fields.
    asides: list[str] = dataclasses.field(default_factory=list)  # What was left unread and is surely harmless.
    advice: dict[str, str] = dataclasses.field(default_factory=dict)  # What to do about an event.
    # The "forms" of the records, and the "system" prompt and "variables" of conversations, or None where those differ.
    prompts: dict[str, Any] = dataclasses.field(default_factory=dict)
    classes: list[str] = dataclasses.field(default_factory=list)  # In the order in which they were met.
    # The first example and the number of examples, of each record that gave several.
    pieces: list[list[int]] = dataclasses.field(default_factory=list)
    extras: dict[str, str] = dataclasses.field(default_factory=dict)  # Whether each is for a "sequence" or a "label".
    dropped: list[int] = dataclasses.field(default_factory=list)  # The places of the records that gave no example.

    def warnings(self) -> list[str]:
        return [*self.notes, *(self._line(event) for event in self.first if event not in _ASKED_FOR)]

    def information(self) -> list[str]:
        return [*self.asides, *(self._line(event) for event in self.first if event in _ASKED_FOR)]

    def _line(self, event: str) -> str:
        line = f"{EVENTS[event]}: {self.counts[event]:,} (first: {self.first[event]})"
        return f"{line}. {self.advice[event]}" if event in self.advice else line


class Log:
    """Gathers a `Provenance`. `where` is the place of the record that is being read."""

    def __init__(self) -> None:
        self.where = ""
        self.file: Path | None = None  # The one that the latest record came from.
        self.counts = dict.fromkeys(EVENTS, 0)
        self.first: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self._asides: list[str] = []
        self._advice: dict[str, str] = {}
        self._unused: set[str] = set()
        self._last: dict[str, str] = {}
        self._forms: set[str] = set()
        self._shared: dict[str, Any] = {}

    def count(self, event: str, where: str, times: int = 1) -> None:
        if times:
            self.counts[event] += times
            self.first.setdefault(event, where)

    def flag(self, event: str, detail: str = "", advice: str = "") -> None:
        """Count the record that is being read, once however often the event happens in it."""
        if self._last.get(event) is not self.where:
            self._last[event] = self.where
            self.count(event, f"{self.where}, {detail}" if detail else self.where)
            if advice:
                self._advice.setdefault(event, advice)

    def warn(self, text: str, topic: str = "") -> None:
        """Keep the first warning on each `topic`, such as a field. A warning about a whole file needs none."""
        if len(self.notes) < _MOST_NOTES:
            self.notes.setdefault(topic or text, text)
        elif (topic or text) not in self.notes:
            self.notes["more"] = f"Only the first {_MOST_NOTES} warnings about files and fields are listed."

    def about_files(self) -> list[str]:
        return [text for topic, text in self.notes.items() if topic == text]

    def mention(self, text: str) -> None:
        if len(self._asides) < _MOST_NOTES:
            self._asides.append(text)

    def unused(self, field: str) -> None:
        if len(self._unused) < _MOST_NOTES:
            self._unused.add(field)

    def prompted(self, form: str, **values: Any) -> None:
        """Note how a record is prompted: through the template ("chat"), as "plain" text, or in some "other" way."""
        self._forms.add(form)
        for name, value in values.items():
            if self._shared.setdefault(name, value) != value:
                self._shared[name] = None

    def origin(self, shapes: dict[str, int]) -> Provenance:
        first = {event: self.first[event] for event in EVENTS if event in self.first}
        notes = list(self.notes.values())
        prompts = {"forms": sorted(self._forms), **self._shared}
        return Provenance(shapes, sorted(self._unused), self.counts, first, notes, self._asides, self._advice, prompts)
