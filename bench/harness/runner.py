"""Finding benchmarks, and running their contestants in turn, each in a process of its own."""

import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.harness import machine, verdict
from bench.harness.spec import Benchmark, Contestant, Options

FOLDER = Path(__file__).resolve().parent.parent
REQUEST, REPLY = "request.json", "reply.json"
VERSION = 1


def names() -> list[str]:
    """The modules in bench/ that define BENCHMARK. They are read, not imported, so a broken one spoils no other."""
    defines = re.compile(r"^BENCHMARK\b", re.MULTILINE)
    return sorted(path.stem for path in FOLDER.glob("*.py") if defines.search(path.read_text(encoding="utf-8")))


def load(name: str) -> Benchmark:
    return _module(name).BENCHMARK


def about(name: str) -> str:
    return (_module(name).__doc__ or "").partition("\n")[0]


def _module(name: str) -> Any:
    return importlib.import_module(name if "." in name else f"bench.{name}")


def run(
    name: str,
    contestants: Sequence[Contestant],
    options: Options,
    *,
    repeats: int,
    logs: Path,
    seconds: float | None = None,
    so_far: Callable[[dict[str, Any]], object] = lambda result: None,
) -> dict[str, Any]:
    """Run a benchmark (a name in bench/, or a dotted module path) and return what its JSON file holds.

    `seconds` takes the place of the benchmark's own limit. `so_far` is given the result after each process.
    """
    benchmark = load(name)
    repeats = min(repeats, benchmark.repeats or repeats)
    rows = {each.name: _empty_row(each) for each in contestants}
    logs.mkdir(parents=True, exist_ok=True)
    start, limit = time.perf_counter(), seconds or benchmark.seconds

    def allowed() -> float | None:
        return limit and min(limit / 3, start + limit - time.perf_counter())

    def result() -> dict[str, Any]:
        return {
            "version": VERSION,
            "benchmark": name,
            "about": about(name),
            "metric": benchmark.metric,
            "higher is better": benchmark.higher_is_better,
            "quick": options.quick,
            "repeats": repeats,
            "seconds": time.perf_counter() - start,
            "setup": prepared.get("values", {}),
            "machine": machine.describe(),
            **verdict.judge(benchmark, {key: row for key, row in rows.items() if _has_ended(row)}),
        }

    with tempfile.TemporaryDirectory(prefix="jaxlora-bench-") as inputs:
        prepared = _spawn(name, None, options, inputs, logs, allowed()) if benchmark.prepare else {"values": {}}
        if "values" not in prepared:
            for row in rows.values():
                row.update(prepared)
        for repeat in range(repeats):
            # Going back and forth spreads a drift in the machine's speed evenly over the contestants.
            for contestant in contestants[:: -1 if repeat % 2 else 1]:
                row = rows[contestant.name]
                if "skipped" in row or "failed" in row or repeat >= (contestant.repeats or repeats):
                    continue
                print(f"{name}: {contestant.name}, run {repeat + 1} of {repeats}", file=sys.stderr, flush=True)
                reply = _spawn(name, contestant, options, inputs, logs, allowed())
                if "values" in reply:
                    row["runs"].append(reply["values"])
                else:
                    row.update(reply)
                so_far(result())
    return result()


def _has_ended(row: dict[str, Any]) -> bool:
    return bool(row["runs"]) or "skipped" in row or "failed" in row


def _empty_row(contestant: Contestant) -> dict[str, Any]:
    row = {"case": contestant.case, "settings": dict(contestant.settings), "env": dict(contestant.env), "runs": []}
    if missing := [package for package in contestant.needs if importlib.util.find_spec(package) is None]:
        row["skipped"] = f"not installed: {', '.join(missing)}"
    return row


def _spawn(
    name: str, contestant: Contestant | None, options: Options, inputs: str, logs: Path, seconds: float | None
) -> dict[str, Any]:
    """Run a contestant, or for None the preparation. The reply has one of the keys values, skipped and failed."""
    if seconds is not None and seconds <= 0:
        return {"failed": "no time was left; raise --seconds"}
    label = re.sub(r"[^\w.=-]+", "_", contestant.name) if contestant else "prepare"
    log = logs / f"{name}.{label}.log"
    with tempfile.TemporaryDirectory(prefix="jaxlora-bench-") as scratch, log.open("w") as output:
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER.parent), os.environ.get("PYTHONPATH")])),
            "JAXLORA_CACHE": os.path.join(scratch, "cache"),
            **(contestant.env if contestant else {}),
        }
        job = dataclasses.asdict(options) | {"inputs": inputs, "started": time.time()}
        request = {"benchmark": name, "contestant": contestant and contestant.name, "job": job}
        Path(scratch, REQUEST).write_text(json.dumps(request, default=str))
        start = time.perf_counter()
        command = [sys.executable, "-m", "bench.harness.worker", scratch]
        status = _run_within(seconds, command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if status is None:
            return {"failed": f"stopped after {seconds:.0f} s; raise --seconds (see {log})"}
        seconds = time.perf_counter() - start
        if status != 0 or not Path(scratch, REPLY).exists():
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            return {"failed": f"{f'killed by signal {-status}' if status < 0 else last_line} (see {log})"}
        reply = json.loads(Path(scratch, REPLY).read_text())
    if contestant and "values" in reply:
        reply["values"]["process s"] = seconds
    return reply


def _run_within(seconds: float | None, command: list[str], **options: Any) -> int | None:
    """The exit status, or None if time ran out. Then its children end too, so that none keeps hold of a GPU."""
    if seconds is None:
        return subprocess.run(command, **options).returncode
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
