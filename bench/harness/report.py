"""A result as Markdown tables, a JSON file and a plot."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from bench.harness.spec import Benchmark

Result = dict[str, Any]


def write(result: Result, out: Path) -> str:
    """Write NAME.json, NAME.md and, if matplotlib is installed, NAME.png. Returns the Markdown."""
    name, text = result["benchmark"], markdown(result)
    write_json(result, out)
    (out / f"{name}.md").write_text(text, encoding="utf-8")
    if importlib.util.find_spec("matplotlib") is None:
        return text + "No plot: matplotlib is not installed.\n"
    plot(result, out / f"{name}.png")
    return text


def write_json(result: Result, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{result['benchmark']}.json").write_text(json.dumps(result, indent=1, default=str) + "\n", "utf-8")


def listing(name: str, about: str, benchmark: Benchmark) -> str:
    lines = [f"{name}{'' if benchmark.default else ' (runs only when named)'}: {about}"]
    for label, default in (("contestants", True), ("with --only", False)):
        if chosen := [each.name for each in benchmark.contestants if each.default == default]:
            lines.append(f"    {label}: {', '.join(chosen)}")
    return "\n".join(lines)


def markdown(result: Result) -> str:
    machine = result["machine"]
    hardware = [machine["processor"], f"{machine['cores']} cores", f"{machine['memory GB']} GB", *machine["gpus"]]
    about = [
        result["about"],
        "A --quick run checks that the benchmark works. Its figures mean nothing." if result["quick"] else "",
        "; ".join(f"{key}: {value}" for key, value in result["setup"].items()),
        f"{', '.join(hardware)}; " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        f"Runs of each: up to {result['repeats']}, in {result['seconds']:.0f} s. Figures are medians. "
        "± is half the range, and is absent after a single run.",
    ]
    blocks = [
        f"## {result['benchmark']}",
        "\n".join(filter(None, about)),
        _figures(result),
        _targets(result),
        "\n".join(f"- {line}" for line in _remarks(result)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _figures(result: Result) -> str:
    summaries = {name: row["summary"] for name, row in result["contestants"].items() if row["summary"]}
    columns = list(dict.fromkeys(key for summary in summaries.values() for key in summary))
    columns.sort(key=lambda key: key != result["metric"])
    rows = []
    for name, summary in summaries.items():
        cells = {key: _number(each["median"]) for key, each in summary.items()}
        if len(result["contestants"][name]["runs"]) > 1:
            for key, each in summary.items():
                cells[key] += f" ± {_number((each['max'] - each['min']) / 2)}"
        rows.append([name, *(cells.get(key, "") for key in columns)])
    return _table(["contestant", *columns], rows)


def _targets(result: Result) -> str:
    rows = []
    for target in result["targets"]:
        if target["contestant"] not in result["contestants"]:
            continue
        times = "x" if target["peer"] else ""
        what = " / ".join(filter(None, [target["contestant"], target["peer"]]))
        value = "not measured" if target["value"] is None else _number(target["value"]) + times
        bounds = [f"{bound} {target[bound]:g}{times}" for bound in ("at least", "at most") if target[bound] is not None]
        verdict = {True: "met", False: "MISSED", None: ""}[target["met"]]
        rows.append([what, target["metric"], value, ", ".join(bounds), verdict])
    return _table(["comparison", "figure", "measured", "target", "verdict"], rows)


def _remarks(result: Result) -> list[str]:
    lines = []
    for name, row in result["contestants"].items():
        if "skipped" in row:
            lines.append(f"{name} skipped: {row['skipped']}")
        if "failed" in row:
            lines.append(f"{name} FAILED: {row['failed']}")
    for check in result["agreement"]:
        what = check["key"] + (f" ({check['case']})" if check["case"] else "")
        verdict = "agrees" if check["agrees"] else f"DIFFERS between {' and '.join(check['between'])}"
        lines.append(f"{what} {verdict}: largest gap {check['gap']:.1e}, allowed {check['tolerance']:g}")
    if not result["agreement"]:
        lines.append("UNCHECKED: no two contestants gave results to compare")
    return lines + result["notes"]


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def plot(result: Result, path: Path) -> None:
    """Bars of the headline figure and of peak memory, with whiskers over the range of the runs."""
    from matplotlib.figure import Figure

    rows = {name: row for name, row in result["contestants"].items() if row["summary"]}
    memory = "device GB" if any("device GB" in row["summary"] for row in rows.values()) else "host GB"
    metrics = list(dict.fromkeys([result["metric"], memory]))
    figure = Figure(figsize=(3 + 4 * len(metrics), 1.5 + 0.35 * len(rows)), layout="constrained")
    figure.suptitle(result["benchmark"] + (" (--quick: not a measurement)" if result["quick"] else ""))
    for axes, metric in zip(figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0], metrics, strict=True):
        for place, (name, row) in enumerate(rows.items()):
            if each := row["summary"].get(metric):
                whiskers = [[each["median"] - each["min"]], [each["max"] - each["median"]]]
                bars = axes.barh(place, each["median"], xerr=whiskers, color="C0" if "jaxlora" in name else "C7")
                axes.bar_label(bars, [_number(each["median"])], padding=3)
        higher = metric == result["metric"] and result["higher is better"]
        axes.set_xlabel(f"{metric} ({'higher' if higher else 'lower'} is better)")
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_ylim(len(rows), -1)
        axes.margins(x=0.15)
    figure.savefig(path, dpi=120)
