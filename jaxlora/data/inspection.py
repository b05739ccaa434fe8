"""What a data set will be trained as, worked out with no model weights."""

import base64
import copy
import dataclasses
import io
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlora.batch import Layout
from jaxlora.data.dataset import Dataset
from jaxlora.data.forest import Example
from jaxlora.data.images.marks import image_spans
from jaxlora.data.images.picture import Picture, pictures_in
from jaxlora.data.load import load_data
from jaxlora.data.pack.loader import Loader
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.display import escaped, html_table, printable, shortened
from jaxlora.errors import InputError, check_number

_UPDATES = 200  # Packed to measure the padding, spread over an epoch.
_SHOWN = 1200  # Characters of one stretch of text.
_THUMBNAIL = 256  # Pixels along its longer side.


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """Prints as a report, shows as one in a notebook, and gives its figures through `to_dict`."""

    _facts: dict[str, Any]
    _pictures: dict[str, Picture] = dataclasses.field(default_factory=dict)  # Those of the samples, by digest.

    def to_dict(self) -> dict[str, Any]:
        """Give the report's figures as a dict of plain values, ready for JSON.

        Example:
            >>> jl.inspect_data(data, tokenizer).to_dict()["lengths"]
        """
        return copy.deepcopy(self._facts)

    def text(self, *, color: bool = False) -> str:
        """Give the report as one string for a terminal.

        Args:
            color: Show trained tokens in green, instead of between « and ».

        Example:
            >>> print(jl.inspect_data(data, tokenizer).text(color=True))
        """
        start, end = ("\x1b[4;32m", "\x1b[0m") if color else ("«", "»")
        lines = [printable(f"{name:<16}{value}") for name, value in self._rows()]
        if self._facts["samples"]:
            lines += ["", f"Trained tokens look {start}like this{end}."]
        for title, parts in self._samples():
            body = "".join(start + printable(text) + end if trained else printable(text) for text, trained in parts)
            lines += ["", printable(f"--- {title}"), body]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        blocks = [html_table(self._rows())]
        if self._facts["samples"]:
            blocks.append("<p>Trained tokens look <mark>like this</mark>.</p>")
        for (title, parts), sample in zip(self._samples(), self._facts["samples"], strict=True):
            images = "".join(_figure(self._pictures[part["image"]]) for part in sample["parts"] if "image" in part)
            body = "".join(f"<mark>{escaped(text)}</mark>" if trained else escaped(text) for text, trained in parts)
            blocks.append(f"<b>{escaped(title)}</b>{images and f'<div>{images}</div>'}")
            blocks.append(f'<pre style="white-space:pre-wrap">{body}</pre>')
        return "".join(blocks)

    def _rows(self) -> Iterator[tuple[str, str]]:
        facts = self._facts
        shapes = "; ".join(f"{name} ({count:,})" for name, count in facts["shapes"].items())
        yield "Shape", f"{facts['kind']}: {shapes}"
        if facts["unused_fields"]:
            yield "Unused fields", ", ".join(facts["unused_fields"])
        yield "Examples", f"{facts['examples']:,}" + (f", with {facts['pairs']:,} pairs" if facts["pairs"] else "")
        if marks := facts["label_counts"]:
            yield "Labels", shortened(", ".join(f"{name} ({count:,})" for name, count in marks.items()), _SHOWN)
        if facts["reward_fields"]:
            yield "For rewards", ", ".join(facts["reward_fields"])
        yield "Tokens", f"{facts['tokens']:,}" + f", of which {facts['labels']:,} are trained" * bool(facts["labels"])
        yield "Lengths", ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items())
        if images := facts["images"]:
            tokens = ", ".join(f"{name} {count:,}" for name, count in images["tokens"].items())
            yield "Images", f"{images['count']:,} in {images['examples']:,} examples; tokens of one: {tokens}"
        yield "Truncated", f"{facts['truncated']:,}"
        yield "Dropped", f"{facts['dropped']:,}"
        yield "Duplicates", f"{facts['duplicates']:,} examples repeat an earlier one"
        if validation := facts["validation"]:
            overlap = "{examples:,} examples; also in training: {in_training:,} whole, {prompt_in_training:,} prompts"
            yield "Validation", overlap.format(**validation)
        if facts["kind"] != "prompts":  # Their rows depend on the answers.
            packing = facts["packing"]
            yield "Packing", f"{1 - packing['padding']:.1%} of slots are used, at batch size {packing['batch_size']}"
            yield "Row lengths", ", ".join(map(str, packing["row_lengths"]))
            yield "Shared prefixes", f"save {packing['shared']:.1%}, about {packing['tokens_saved']:,} tokens an epoch"
        for remark in facts["remarks"]:
            yield "Note", remark

    def _samples(self) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
        for sample in self._facts["samples"]:
            title = ", ".join(
                filter(None, [f"Example {sample['example']}", sample["side"], f"{sample['tokens']} tokens"])
            )
            yield title, [(shortened(part["text"], _SHOWN), part["trained"]) for part in sample["parts"]]


def inspect_data(
    source: Any,
    tokenizer: Tokenizer | None = None,
    *,
    validation: Any = None,
    batch_size: int = 8,
    layout: Layout | None = None,
    seed: int = 0,
    show: int = 3,
    **options: Any,
) -> Inspection:
    """Give an `Inspection` of what data will be trained as: lengths, what was cut or dropped, duplicates and padding.

    Args:
        source: A data set from `load_data`, or anything that `load_data` reads.
        tokenizer: From `load_tokenizer`. Without one, examples are shown as token ids.
        validation: A second source, or a fraction to split off. Its overlap with the training data is reported.
        batch_size: The number of examples in an update, for measuring the padding.
        layout: How updates are cut into micro-batches, for measuring the padding. The default is `Layout()`.
        seed: Sets the split and the order in which examples are packed.
        show: How many examples to print, with their trained tokens marked.
        **options: Options of `load_data`, for a source that is not loaded yet.

    Example:
        >>> print(jl.inspect_data("train.jsonl", tokenizer, validation=0.1, max_length=1024))
    """
    check_number("show", show, whole=True, least=0)
    if isinstance(source, Dataset) and options and isinstance(validation, Dataset | float | None):
        raise InputError(f"The data is already loaded, so {', '.join(options)} cannot apply. Pass that to load_data.")
    data = source if isinstance(source, Dataset) else load_data(source, tokenizer, **options)
    if isinstance(validation, float):
        data, validation = data.split(validation, seed=seed)
    elif not isinstance(validation, Dataset | None):
        validation = load_data(validation, tokenizer, **options)
    packing = _packing(Loader(data, batch_size=batch_size, layout=layout, seed=seed))

    wholes, prompts = _hashes(data)
    overlap = None
    if validation is not None:
        validation_wholes, validation_prompts = _hashes(validation)
        overlap = {
            "examples": len(validation),
            "in_training": int(np.isin(validation_wholes, wholes).sum()),
            "prompt_in_training": int(np.isin(validation_prompts, prompts).sum()),
        }
    shown = range(min(show, len(data)))
    marked = data.kind in ("unpaired", "classes")
    return Inspection(
        {
            "kind": data.kind,
            "shapes": data.origin.shapes,
            "unused_fields": data.origin.unused_fields,
            "examples": len(data),
            "sequences": data.n_sequences,
            "pairs": data.n_pairs,
            "tokens": data.n_tokens,
            "labels": data.n_labels,
            "label_counts": dict(
                Counter(_label(data, data[n]) for n in range(len(data) if marked else 0)).most_common()
            ),
            "reward_fields": list(data.fields(0).others) if data.kind == "prompts" else [],
            "lengths": _spread(data.each("longest")),
            "images": _images(data),
            "truncated": data.n_truncated,
            "dropped": data.n_dropped,
            "counts": data.counts,
            "remarks": data.origin.warnings() + data.origin.information(),
            "duplicates": len(data) - len(np.unique(wholes)),
            "validation": overlap,
            "packing": packing,
            "samples": [each for index in shown for each in _samples(data, index, tokenizer)],
        },
        {each.digest: each for index in shown for ids in data[index].tokens for each in pictures_in(ids)},
    )


def _spread(counts: Any) -> dict[str, int]:
    found = np.percentile(counts, [0, 50, 95, 100], method="higher").tolist()
    return dict(zip(["min", "median", "p95", "max"], found, strict=True))


def _images(data: Dataset) -> dict[str, Any] | None:
    if not data.pictures:
        return None
    examples = sum(bool(own) for source in data.sources for own in source.pictures_by_example())
    return {"count": len(data.pictures), "examples": examples, "tokens": _spread([x.tokens for x in data.pictures])}


def _caption(picture: Picture) -> str:
    (height, width), paths, tiles = picture.original.size, picture.original.paths, len(picture.grids)
    name = os.path.basename(paths[0]) if paths else "image"
    return f"{name}, {width}x{height}, {picture.tokens:,} tokens" + f" in {tiles} tiles" * (tiles > 1)


def _figure(picture: Picture) -> str:
    try:
        (image := picture.image()).thumbnail((_THUMBNAIL, _THUMBNAIL))
    except InputError as error:
        return f"<p>{escaped(error)}</p>"
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    caption = f"<figcaption>{escaped(_caption(picture))}</figcaption>"
    return f'<figure style="display:inline-block;margin:4px"><img src="{source}">{caption}</figure>'


def _hashes(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """A 64-bit hash of each example, and of its tokens before the first label. Plain text is its own prompt."""
    wholes, prompts = np.empty((2, len(data)), np.int64)
    for index in range(len(data)):
        example = data[index]
        wholes[index] = hash((*(ids.tobytes() for ids in example.tokens), example.pairs.tobytes()))
        first = int(example.trained[0].argmax())
        prompts[index] = hash(example.tokens[0][:first].tobytes()) if first > 1 else wholes[index]
    return wholes, prompts


def _packing(loader: Loader) -> dict[str, Any]:
    slots = padding = alone = tokens = 0
    needed = loader.data.slots(share_prefixes=False)
    count = min(loader.steps_per_epoch, _UPDATES, max(1, 16 * _UPDATES // loader.batch_size))
    for step in np.linspace(0, loader.steps_per_epoch - 1, max(count, 1), dtype=int).tolist():
        update = loader.update(step)
        slots, padding, tokens = slots + update.slots, padding + update.padding, tokens + update.tokens
        alone += int(needed[loader.indices(step)].sum())
    shared = (alone - (slots - padding)) / tokens
    return {
        "batch_size": loader.batch_size,
        "row_lengths": list(loader.row_lengths),
        "padding": padding / slots,
        "shared": shared,
        "tokens_saved": round(shared * loader.data.n_tokens),
    }


def _label(data: Dataset, example: Example) -> str:
    return (data.classes or ("bad", "good"))[int(example.extras["label" if data.classes else "desirable"][0])]


def _samples(data: Dataset, index: int, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    """An example's one sequence, the first and last copy of a conversation, or the two sides of the first pair."""
    example = data[index]
    sides: Any = [(_label(data, example) if data.kind in ("unpaired", "classes") else None, 0)]
    if data.kind == "sft" and len(example.tokens) > 1:
        sides = [(f"copy {n + 1} of {len(example.tokens)}", n) for n in (0, len(example.tokens) - 1)]
    elif data.kind == "preference":
        sides = zip(("chosen", "rejected"), example.pairs[0], strict=True)
    for side, number in sides:
        ids, parts, end, before = example.tokens[number].tolist(), [], 0, ""
        kinds: list[Any] = example.trained[number].tolist()  # Whether a token is trained, or else its image and start.
        reader = tokenizer or data.tokenizer
        for picture, start, stop in image_spans(ids, reader.token_id) if reader else ():
            kinds[start:stop] = [(picture, start)] * (stop - start)
        for kind, run in itertools.groupby(kinds):
            end += len(list(run))
            # A token's text can depend on the one before it, so each part is cut from a decoding of all so far.
            text = (
                tokenizer.decode(ids[:end], skip_special_tokens=False) if tokenizer else " ".join(map(str, ids[:end]))
            )
            if isinstance(kind, bool):
                parts.append({"text": text[len(before) :], "trained": kind})
            else:
                parts.append({"text": f"[{_caption(kind[0])}]", "trained": False, "image": kind[0].digest})
            before = text
        yield {"example": index, "side": side, "tokens": len(ids), "parts": parts}
