"""From the contestants' raw figures to medians, agreement and targets."""

import math
import statistics
from fnmatch import fnmatchcase
from typing import Any

from bench.harness.spec import Benchmark, Target

Rows = dict[str, dict[str, Any]]


def judge(benchmark: Benchmark, rows: Rows) -> dict[str, Any]:
    """`rows` holds each contestant's case and runs, and "skipped" or "failed" if it did not finish.

    "sound" is True if results were compared and all agree, and None if nothing failed but none were compared.
    """
    finished = {name: row for name, row in rows.items() if "skipped" not in row and "failed" not in row}
    summaries = {name: summarise(row["runs"]) for name, row in finished.items()}
    medians = {name: {key: each["median"] for key, each in summary.items()} for name, summary in summaries.items()}
    checks = agreement(benchmark, finished)
    is_faulty = any(not check["agrees"] for check in checks) or any("failed" in row for row in rows.values())
    return {
        "contestants": {name: row | {"summary": summaries.get(name, {})} for name, row in rows.items()},
        "agreement": checks,
        "targets": [compare(target, benchmark.metric, medians) for target in benchmark.targets],
        "notes": list(benchmark.notes(medians)) if benchmark.notes else [],
        "sound": False if is_faulty else True if checks else None,
    }


def summarise(runs: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    summary = {}
    for key, first in runs[0].items():
        if isinstance(first, int | float) and not isinstance(first, bool):
            values = [run[key] for run in runs if key in run]
            summary[key] = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return summary


def agreement(benchmark: Benchmark, rows: Rows) -> list[dict[str, Any]]:
    """For each case and key, how far the farthest run is from the case's first."""
    checks = []
    for case in dict.fromkeys(row["case"] for row in rows.values()):
        runs = [(name, run) for name, row in rows.items() if row["case"] == case for run in row["runs"]]
        for key, tolerance in benchmark.agree.items():
            values = [(name, run[key]) for name, run in runs if key in run]
            if len({name for name, _ in values}) < 2:
                continue
            first, reference = values[0]
            gap, farthest = max((_gap(reference, value), name) for name, value in values[1:])
            check = {"case": case, "key": key, "between": [first, farthest], "gap": gap, "tolerance": tolerance}
            checks.append(check | {"agrees": gap <= tolerance})
    return checks


def _gap(reference: float | list[float], other: float | list[float]) -> float:
    left, right = (value if isinstance(value, list) else [value] for value in (reference, other))
    if not left or len(left) != len(right) or not all(map(math.isfinite, left + right)):
        return math.inf
    return max(abs(a - b) / max(1.0, abs(a)) for a, b in zip(left, right, strict=True))


def compare(target: Target, headline: str, medians: dict[str, dict[str, float]]) -> dict[str, Any]:
    """A target's figure and whether it is met; both are None if either side did not run."""
    metric = target.metric or headline
    figures = {name: values[metric] for name, values in medians.items() if metric in values}
    value, peer = figures.get(target.contestant), target.peer
    if peer is not None:
        peers = [name for name in figures if fnmatchcase(name, peer) and name != target.contestant]
        peer = (max if target.at_most is None else min)(peers, key=figures.__getitem__, default=peer)
        value = value / figures[peer] if value is not None and peers and figures[peer] else None
    met = None
    if value is not None and (target.at_least, target.at_most) != (None, None):
        met = (target.at_least is None or value >= target.at_least) and (
            target.at_most is None or value <= target.at_most
        )
    bounds = {"at least": target.at_least, "at most": target.at_most}
    return {"contestant": target.contestant, "peer": peer, "metric": metric, "value": value, **bounds, "met": met}
