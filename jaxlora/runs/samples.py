"""Some of the answers that a run sampled: OUT/samples.jsonl, and how they are shown."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlora.display import html_table, printable, shortened
from jaxlora.errors import StorageError
from jaxlora.inference.episodes import spelt_message
from jaxlora.rl.matching import text_of
from jaxlora.storage import files

_SHOWN = 400  # Characters of a prompt or an answer.


class Samples(Sequence[dict[str, Any]]):
    """A dict for each batch of answers, with the `step`, one `prompt` and its `answers`. The latest is displayed."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / "samples.jsonl" if folder else None
        self._samples = list(self._read())

    def _read(self) -> Iterator[dict[str, Any]]:
        if self._path is None or not files.is_present(self._path):
            return
        with files.reading(self._path):
            lines = self._path.read_bytes().splitlines()
        for line in lines:
            with contextlib.suppress(ValueError):  # A kill may have cut it short.
                if isinstance(sample := json.loads(line), dict) and sample.keys() >= {"step", "prompt", "answers"}:
                    yield sample

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    def add(self, sample: Mapping[str, Any]) -> None:
        """A step that is made again after a kill has the same answers, which the file already holds."""
        if self._samples and sample["step"] <= self._samples[-1]["step"] and sample in self._samples:
            return
        self._samples.append(dict(sample))
        if self._path is None:
            return
        try:
            with self._path.open("ab+") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                file.write(b"\n" * (file.read() not in (b"", b"\n")) + json.dumps(sample, default=str).encode() + b"\n")
        except OSError as error:
            raise StorageError(f"Cannot write {self._path}: {error}. Free some space, and run it again.") from error

    def _rows(self) -> Iterator[tuple[str, str]]:
        latest = self._samples[-1]
        yield f"step {latest['step']}", shortened(text_of(latest["prompt"]), _SHOWN)
        if "reference" in latest:
            yield "reference", shortened(str(latest["reference"]), _SHOWN)
        for each in sorted(latest["answers"], key=lambda answer: -answer["advantage"]):
            scores = [f"{name} {_number(score)}" for name, score in each.get("rewards", {}).items()]
            lines = [f"observation: {each['observation']}"] if "observation" in each else []
            lines += map(spelt_message, each["messages"]) if "messages" in each else [each["text"]]
            text = "\n".join(shortened(line, _SHOWN) for line in lines) + " [cut off]" * (
                each["finish_reason"] == "length"
            )
            yield _number(each["reward"]) + f" ({', '.join(scores)})" * (len(scores) > 1), text

    def __repr__(self) -> str:
        return printable("\n".join(f"{left}: {right}" for left, right in self._rows())) if self else "No samples."

    def _repr_html_(self) -> str:
        return html_table(self._rows() if self else ())


def _number(score: float | None) -> str:
    return "none" if score is None else f"{score:.3g}"
