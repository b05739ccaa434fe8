"""Showing a run as it goes: a bar in a terminal, or a bar and a loss curve in a notebook."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxlora.display import ForgivingStream, escaped
from jaxlora.errors import logger
from jaxlora.lora.adapter import Adapter
from jaxlora.models.model import Model
from jaxlora.parallel.group import Group
from jaxlora.runs.plots import curve, main_figure
from jaxlora.runs.run import Run

Watcher = Callable[[dict[str, Any]], None]  # Is given each new line of history, and then what callbacks add to it.

_RECENT = 20  # Speeds are medians over this many steps, since any one of them may have compiled.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 250, 72, 628, 62, 226
_COLOURS = {"": "#1f77b4", "eval_": "#ff7f0e"}


def announce(model: Any, adapter: Any, group: Group) -> None:
    trainable, frozen = _parameters(adapter), _parameters(model)
    if isinstance(model, Model):
        dtype = model.dtype.name + (f" with {model.quantization} layers" if model.quantization else "")
    else:
        dtype = max(jax.tree.leaves((model, adapter)), key=np.size).dtype.name
    sharded = ", with the base sharded" if isinstance(model, Model) and model.mesh is not None else ""
    where = f"{group.size} x {group.devices[0].device_kind}{sharded}"
    logger.info("Training %s of %s parameters in %s on %s.", f"{trainable:,}", f"{trainable + frozen:,}", dtype, where)


def _parameters(tree: Any) -> int:
    return tree.parameter_count() if isinstance(tree, Model | Adapter) else sum(map(np.size, jax.tree.leaves(tree)))


def _status(run: Run) -> str:
    record = run.history[-1]
    unit = "tokens" if "tokens" in record else "examples"
    rate = np.median([each[unit] / each["seconds"] for each in run.history[-_RECENT:]])
    name = main_figure(run.history)
    return f"{name} {record[name]:.4f}, {rate:,.0f} {unit}/s"


def progress(run: Run) -> contextlib.AbstractContextManager[Watcher]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _picture(run) if hasattr(shell, "kernel") else _bar(run)


@contextlib.contextmanager
def _bar(run: Run) -> Iterator[Watcher]:
    interval = 0.1 if sys.stderr and sys.stderr.isatty() else 10  # A log file keeps every redrawing.
    layout = "{n}/{total} |{bar}| {elapsed}, {remaining} left{postfix}"
    options = {"bar_format": layout, "mininterval": interval, "miniters": 1, "file": ForgivingStream(sys.stderr)}
    with tqdm(total=run.steps, initial=run.step, **options) as bar:
        validation = ""

        def show(record: dict[str, Any]) -> None:
            nonlocal validation
            if "eval_loss" in record:
                validation = f", validation {record[f'eval_{main_figure(run.history)}']:.4f}"
                validation += "".join(f", {x} {record[f'eval_{x}']:.3g}" for x in run.settings.get("metrics", ()))
            bar.set_postfix_str(_status(run) + validation, refresh=False)
            bar.update(record["step"] - bar.n)

        yield show


@contextlib.contextmanager
def _picture(run: Run) -> Iterator[Watcher]:
    """One SVG output that is redrawn in place, so it needs no widgets and survives in the saved notebook."""
    from IPython.display import display

    def bundle(caption: str) -> dict[str, str]:
        caption = f"step {run.step} of {run.steps}, {caption}"
        return {"image/svg+xml": _draw(run, caption), "text/plain": caption}

    handle = display(bundle("compiling"), raw=True, display_id=True)
    drawn, latest = 0.0, "no new steps"
    ends: dict[int, float] = {}
    table = display(run.samples, display_id=True) if "generations" in run.settings["objective"] else None

    def show(record: dict[str, Any]) -> None:
        nonlocal drawn, latest
        latest = _status(run)
        ends[record["step"]] = time.monotonic()
        if time.monotonic() - drawn > 1:
            left = tqdm.format_interval(seconds_left(run, list(ends.values())))
            handle.update(bundle(f"{latest}, {left} left"), raw=True)
            drawn = time.monotonic()
            if table:
                table.update(run.samples)

    try:
        yield show
    finally:
        handle.update(bundle(latest), raw=True)
        if table:
            table.update(run.samples)


def seconds_left(run: Run, ends: list[float]) -> float:
    """From the usual update, and the time that evaluating and saving have taken. `ends` are when the last steps did."""
    seconds = [record["seconds"] for record in run.history]
    between = (ends[-1] - ends[0] - sum(seconds[len(seconds) - len(ends) + 1 :])) / max(len(ends) - 1, 1)
    return (float(np.median(seconds[-_RECENT:])) + max(between, 0)) * (run.steps - run.step)


def _draw(run: Run, caption: str) -> str:
    def text(x: float, y: float, words: object, anchor: str = "start", colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escaped(words)}</text>'

    span = _RIGHT - _LEFT
    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<rect x="{_LEFT}" y="10" width="{span}" height="12" fill="#e4e4e4"/>',
        f'<rect x="{_LEFT}" y="10" width="{span * run.step / run.steps:.1f}" height="12" fill="{_COLOURS[""]}"/>',
        text(_LEFT, 42, caption),
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#999"/>',
        text(_LEFT, _BOTTOM + 16, 0, "middle"),
        text(_RIGHT, _BOTTOM + 16, run.steps, "end"),
    ]
    colours = {prefix + main_figure(run.history): colour for prefix, colour in _COLOURS.items()}
    curves = {name: [point for point in curve(run.history, name) if math.isfinite(point[1])] for name in colours}
    if values := [value for points in curves.values() for _, value in points]:
        low, high = min(values), max(values)
        parts += [text(_LEFT - 6, _TOP + 8, f"{high:.3g}", "end"), text(_LEFT - 6, _BOTTOM, f"{low:.3g}", "end")]
        for line, (name, points) in enumerate(item for item in curves.items() if item[1]):
            thinned = [*points[: -1 : len(points) // span + 1], points[-1]]
            xy = [(_LEFT + span * s / run.steps, np.interp(v, [low, high], [_BOTTOM, _TOP])) for s, v in thinned]
            path, colour = " ".join(f"{x:.1f},{y:.1f}" for x, y in xy), colours[name]
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
            parts.append(f'<circle cx="{xy[-1][0]:.1f}" cy="{xy[-1][1]:.1f}" r="3" fill="{colour}"/>')
            parts.append(text(_RIGHT, _TOP + 8 + 16 * line, name, "end", colour))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )
