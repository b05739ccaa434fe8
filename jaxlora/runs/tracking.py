"""`report_to`: sending a run's settings, metrics and samples to trackers, none of which can end or hold up the run."""

import collections
import contextlib
import hashlib
import json
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxlora.config import TrainConfig
from jaxlora.display import printable
from jaxlora.errors import InputError, first_line, logger
from jaxlora.rl.matching import text_of
from jaxlora.runs.config_file import FROM_COMMAND
from jaxlora.runs.report import Watcher
from jaxlora.runs.run import Run
from jaxlora.runs.trackers import TRACKERS, Rows, Tracker
from jaxlora.storage import files

_START_SECONDS, _RETRY_SECONDS, _FINISH_SECONDS = 30.0, 60.0, 60.0
_SAMPLED_STEPS = 20  # A run sends its samples about this many times, since each table is a file to upload.
_VERSION = 1
Entry = tuple[int, Mapping[str, float], Mapping[str, Rows]]  # A step, its metrics, and its tables of samples.


@contextlib.contextmanager
def tracking(
    config: TrainConfig, run: Run, identity: object, answers: Callable[[], Mapping[str, Rows]], *, ended: bool
) -> Iterator[Watcher]:
    """`answers` gives the tables of the latest evaluation. A run that has `ended` only fills in missing steps."""
    ledger, senders = _Ledger(run, identity), []
    for name in config.trackers:
        key = f"{name}/{config.project}" if config.project else name
        if not (ended and ledger.sent.get(key, 0) >= run.step):
            title = config.run_name or (run.folder.name if run.folder else ledger.id[:8])
            tracker = TRACKERS[name](ledger.id, title, config.project, run.folder, ledger.sent.get(key, 0))
            senders.append(_Sender(tracker, run, ledger, key))

    def watch(record: dict[str, Any]) -> None:
        step, tables = record["step"], dict(answers() if "eval_loss" in record else {})
        if "epoch" in record and (step % math.ceil(run.steps / _SAMPLED_STEPS) == 0 or step in (1, run.steps)):
            tables |= _sampled(run, step)
        for sender in senders:
            sender.add((step, _tagged(record), tables))

    try:
        yield watch
    finally:
        for sender in senders:
            sender.close("failed" if run.status == "running" else run.status)


def _tagged(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in record.items()
        if name != "step" and math.isfinite(value)
    }


def _sampled(run: Run, step: int) -> dict[str, Rows]:
    rows = [
        {"prompt": printable(text_of(sample["prompt"])), "answer": printable(each["text"])}
        | {name: each.get(name) for name in ("reward", "advantage", "finish_reason")}
        for sample in run.samples
        if sample["step"] == step
        for each in sample["answers"]
    ]
    return {"train/samples": rows} if rows else {}


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    objective = dict(settings["objective"])
    found = {"model": settings["model"], "objective": objective.pop("name"), **settings["inputs"].get("flags", {})}
    found |= settings["notes"] | objective | (settings["lora"] or {}) | settings["train"] | {"steps": settings["steps"]}
    return {name: value for name, value in found.items() if name != FROM_COMMAND}


class _Ledger:
    """OUT/trackers.json: the run's id, and the last step that each tracker has taken."""

    def __init__(self, run: Run, identity: object) -> None:
        self._path, self._lock = run.folder and run.folder / "trackers.json", threading.Lock()
        self._run = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self.id, self.sent = uuid.uuid4().hex, dict[str, int]()
        with contextlib.suppress(InputError, KeyError):
            saved = files.read_json(self._path) if self._path else {}
            if saved["version"] == _VERSION and (run.step or saved["run"] == self._run):  # Or another run began here.
                self.id, self.sent = saved["id"], saved["sent"]

    def note(self, key: str, step: int) -> None:
        with self._lock:
            self.sent[key] = step
            if self._path:
                files.write_json(self._path, {"version": _VERSION, "id": self.id, "run": self._run, "sent": self.sent})


class _Sender:
    """A thread for one tracker. What cannot be sent waits, and is tried again a minute later."""

    def __init__(self, tracker: Tracker, run: Run, ledger: _Ledger, key: str) -> None:
        self._tracker, self._settings, self._ledger, self._key = tracker, _flat(run.settings), ledger, key
        self._waiting = collections.deque[Entry]((each["step"], _tagged(each), {}) for each in run.history)
        self._status: str | None = None
        self._is_started = self._has_warned = False
        self._wake, self._tried = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name=f"jaxlora-{key}", daemon=True)
        self._thread.start()
        self._tried.wait(_START_SECONDS)  # It may ask the user to log in.

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        self._wake.set()

    def close(self, status: str) -> None:
        self._status = status
        self._wake.set()
        left = math.inf
        while self._thread.is_alive() and len(self._waiting) < left:  # For as long as it gets on.
            left = len(self._waiting)
            self._thread.join(_FINISH_SECONDS)
        if self._waiting or self._thread.is_alive():
            again = " Run the same command or call again to send them." * bool(self._tracker.folder)
            logger.warning("The tracker %s may lack some of the run's steps.%s", self._key, again)

    def _work(self) -> None:
        due = 0.0
        while True:
            status = self._status
            try:
                if status or time.monotonic() >= due:
                    self._send()
                if status:
                    self._tracker.finish(status)
            except (Exception, SystemExit) as error:
                if not self._has_warned:
                    logger.warning("The tracker %s failed (%s). Training goes on.", self._key, first_line(error))
                due, self._has_warned = time.monotonic() + _RETRY_SECONDS, True
            self._tried.set()
            if status:
                return
            self._wake.wait()
            self._wake.clear()

    def _send(self) -> None:
        tracker, last = self._tracker, 0
        if not self._is_started:
            tracker.start(self._settings)
            self._is_started = True
            self._ledger.note(self._key, tracker.sent)
        try:
            while self._waiting:
                step, metrics, tables = self._waiting[0]
                if step > tracker.sent:  # It has the earlier ones, even those that a kill has made the run repeat.
                    if metrics:
                        tracker.log(step, metrics)
                    self._waiting[0], last = (step, {}, {}), step  # A table that it refuses must not block the rest.
                    for name, rows in tables.items():
                        tracker.log_samples(step, name, rows)
                self._waiting.popleft()
        finally:
            if last:
                self._ledger.note(self._key, last)
