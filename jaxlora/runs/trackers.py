"""The clients of Weights & Biases, MLflow, Trackio and TensorBoard, behind one interface. `tracking.py` feeds them."""

import dataclasses
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from jaxlora.errors import import_extra

Rows = Sequence[Mapping[str, Any]]


@dataclasses.dataclass
class Tracker:
    """One run's record in one tracker. `id` stays the same when the run resumes, and `sent` is its last step there."""

    id: str
    name: str
    project: str | None
    folder: Path | None
    sent: int

    module: ClassVar[str]
    # A client sends only what the run gives it. A user who sets one of these variables decides otherwise.
    quiet: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        self.library = self.imported()

    @classmethod
    def imported(cls) -> Any:
        for name, value in cls.quiet.items():
            os.environ.setdefault(name, value)
        return import_extra(cls.module, extra := cls.__name__.lower(), f"Reporting to {extra}")

    def start(self, settings: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def log_samples(self, step: int, name: str, rows: Rows) -> None:
        raise NotImplementedError

    def finish(self, status: str) -> None:
        raise NotImplementedError


def _table(rows: Rows) -> dict[str, list[Any]]:
    return {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}


class Wandb(Tracker):
    module = "wandb"
    quiet: ClassVar = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_X_SAVE_REQUIREMENTS": "false",
        **{f"WANDB_{x}": "true" for x in ("DISABLE_GIT", "DISABLE_CODE", "X_DISABLE_META", "X_DISABLE_STATS")},
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
    }

    def start(self, settings: Mapping[str, Any]) -> None:
        self.is_own = self.library.run is None
        self.run = self.library.run or self.library.init(
            project=self.project or os.environ.get("WANDB_PROJECT") or "jaxlora",
            name=self.name,
            id=self.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or self.folder,
        )
        self.run.config.update(dict(settings), allow_val_change=True)
        for section in ("train/*", "eval/*"):  # Its own step counts calls, and can never go back.
            self.run.define_metric(section, step_metric="step")

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.run.log({"step": step, **metrics})

    def log_samples(self, step: int, name: str, rows: Rows) -> None:
        self.log(step, {name: self.library.Table(**_table(rows), allow_mixed_types=True)})

    def finish(self, status: str) -> None:
        if self.is_own:
            self.run.finish(exit_code=int(status == "failed"))


class Mlflow(Tracker):
    module = "mlflow"
    quiet: ClassVar = {"MLFLOW_DISABLE_TELEMETRY": "true"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.active = self.library.active_run()  # Each thread has its own.

    def start(self, settings: Mapping[str, Any]) -> None:
        self.client = self.library.MlflowClient()
        run, entities = self.active or self._own_run(), self.library.entities
        self.run_id, known = run.info.run_id, self.client.get_run(run.info.run_id).data.params
        values = {self._key(name): str(value) for name, value in settings.items()}
        # A parameter cannot change, so a setting that a resumed run has changed becomes a tag.
        params = [entities.Param(name, x) for name, x in values.items() if name not in known]
        tags = [entities.RunTag(name, x) for name, x in values.items() if known.get(name, x) != x]
        self.client.log_batch(self.run_id, params=params, tags=tags)

    def _own_run(self) -> Any:
        project = self.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "jaxlora"
        known = self.client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else self.client.create_experiment(project)
        for run in self.client.search_runs([experiment], f"tags.jaxlora_run = '{self.id}'"):
            self.client.update_run(run.info.run_id, status="RUNNING")
            return run
        self.sent = 0  # The store may be another than last time.
        return self.client.create_run(experiment, tags={"jaxlora_run": self.id}, run_name=self.name)

    @staticmethod
    def _key(name: str) -> str:
        return re.sub(r"[^\w./ -]", "_", name)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self.library.entities.Metric
        self.client.log_batch(self.run_id, [metric(self._key(name), x, now, step) for name, x in metrics.items()])

    def log_samples(self, step: int, name: str, rows: Rows) -> None:
        self.client.log_dict(self.run_id, _table(rows), f"{name}/step-{step:08d}.json")

    def finish(self, status: str) -> None:
        if not self.active:
            self.client.set_terminated(self.run_id, {"failed": "FAILED", "interrupted": "KILLED"}.get(status))


class Trackio(Tracker):
    module = "trackio"

    def start(self, settings: Mapping[str, Any]) -> None:
        self.run = self.library.init(
            project=self.project or os.environ.get("TRACKIO_PROJECT") or "jaxlora",
            name=f"{self.name}-{self.id[:6]}",  # It resumes a run by its name.
            config=dict(settings),
            resume="allow",
            embed=False,
            auto_log_cpu=False,
            auto_log_gpu=False,
        )

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.run.log(dict(metrics), step=step)

    def log_samples(self, step: int, name: str, rows: Rows) -> None:
        self.log(step, {name: self.library.Table(**_table(rows))})

    def finish(self, status: str) -> None:
        self.library.finish()


class Tensorboard(Tracker):
    """Events are written at once. SummaryWriter's thread would die on a full disk, and its queue then block."""

    module = "tensorboardX"

    def start(self, settings: Mapping[str, Any]) -> None:
        assert self.folder is not None
        (self.folder / "tensorboard").mkdir(exist_ok=True)
        prefix, self.events = str(self.folder / "tensorboard" / "events"), self.library.proto.event_pb2
        self.writer = self.library.event_file_writer.EventsWriter(prefix, f".{self.sent:08d}")
        # This hides whatever an earlier process logged from that step on.
        self._write(self.sent + 1, session_log=self.events.SessionLog(status=self.events.SessionLog.START))
        self.log_samples(self.sent + 1, "settings", [settings])

    def _write(self, step: int, **content: Any) -> None:
        self.writer.write_event(self.events.Event(wall_time=time.time(), step=step, **content))
        self.writer.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._write(step, summary=self.library.summary.scalar(name, value))

    def log_samples(self, step: int, name: str, rows: Rows) -> None:
        text = "\n".join(f"    {line}" for line in json.dumps(rows, indent=1, ensure_ascii=False).splitlines())
        self._write(step, summary=self.library.summary.text(name, text))  # Markdown shows indented lines as they are.

    def finish(self, status: str) -> None:
        self.writer.close()


TRACKERS: dict[str, type[Tracker]] = {kind.__name__.lower(): kind for kind in (Wandb, Mlflow, Trackio, Tensorboard)}
