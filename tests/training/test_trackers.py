"""Each tracker's real client, offline or on a local store."""

import errno
import json
import os
import shutil
import struct
import sys
import threading
from pathlib import Path

import pytest

import jaxlora as jl
from jaxlora.runs import tracking
from jaxlora.runs.trackers import TRACKERS, Tensorboard
from tests.inference.talker import talker
from tests.training import toy


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Clients read these as they are imported."""
    folder = tmp_path_factory.mktemp("trackers")
    variables = {f"WANDB_{x}_DIR": folder / x for x in ("CACHE", "CONFIG", "DATA", "ARTIFACT")}
    variables |= {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_SILENT": "true"}
    variables |= {"WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9"}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "TRACKIO_DIR": os.environ["TRACKIO_DIR"]}
    variables |= {name: value for kind in TRACKERS.values() for name, value in kind.quiet.items()}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "TRACKIO_"))]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.chdir(folder)
        yield folder
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


# Each reader gives the records' ids, the settings, each metric's (step, value) pairs, and all the samples as text.
def read_tensorboard(out, project):
    from tensorboardX.proto.event_pb2 import Event

    data, metrics, texts = b"".join(path.read_bytes() for path in sorted((out / "tensorboard").iterdir())), {}, {}
    while data:  # Each record is a length, a checksum, an event and another checksum.
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            if value.HasField("tensor"):
                texts.setdefault(value.tag.split("/")[0], []).extend(json.loads(value.tensor.string_val[0]))
            else:
                metrics.setdefault(value.tag, []).append((event.step, value.simple_value))
    return [out], texts.pop("settings")[-1], metrics, json.dumps(texts)


def read_mlflow(out, project):
    import mlflow

    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name(project).experiment_id])
    info, data = runs[0].info, runs[0].data
    assert (info.status, info.run_name) == ("FINISHED", out.name)
    found = {name: client.get_metric_history(info.run_id, name) for name in data.metrics}
    files = [x.path for name in ("train/samples", "eval/samples") for x in client.list_artifacts(info.run_id, name)]
    samples = [mlflow.artifacts.load_text(f"{info.artifact_uri}/{path}") for path in files]
    return runs, data.params | data.tags, {x: sorted((m.step, m.value) for m in found[x]) for x in found}, str(samples)


def read_trackio(out, project):
    from trackio.sqlite_storage import SQLiteStorage

    runs, metrics = SQLiteStorage.get_run_records(project), {}
    for line in (lines := SQLiteStorage.get_logs(project, runs[0]["name"])):
        for name, value in line.items():
            metrics.setdefault(name, []).append((line["step"], value))
    return runs, SQLiteStorage.get_run_config(project, runs[0]["name"]), metrics, json.dumps(lines)


def read_wandb(out, project):
    from wandb.proto.wandb_internal_pb2 import Record

    ids, settings, metrics = set(), {}, {}
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""  # LevelDB's log: blocks of 32 KiB, with a header for each piece.
        while at + 7 <= len(data):
            size, kind = struct.unpack_from("<HB", data, at + 4)
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                record, whole = Record.FromString(whole), b""
                assert not record.HasField("stats") and not record.HasField("output_raw")
                ids |= {(record.run.project, record.run.run_id)} if record.HasField("run") else set()
                settings |= {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.config.update}
                line = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
                for name, value in line.items():
                    metrics.setdefault(name, []).append((line["step"], value))
    assert {name for name, _ in ids} == {project}
    return ids, settings, metrics, str([path.read_text() for path in out.glob("wandb/offline-run-*/**/*.table.json")])


def reader(name):
    pytest.importorskip(TRACKERS[name].module)
    return globals()[f"read_{name}"]


@pytest.mark.parametrize("name", TRACKERS)
def test_a_resumed_run_continues_its_record(stores, tmp_path, name):
    read, options = reader(name), {"out": tmp_path, "report_to": name, "project": "toy", "eval_data": toy.HELD_OUT}
    log = [lambda run: run.log(twice=2 * run.step)]
    toy.train(**options, steps=4, callbacks=[*log, *toy.stop_at(2)])
    run = toy.train(**options, callbacks=log)
    toy.train(**options)  # It has ended, so nothing is sent twice.
    records, settings, metrics, _ = read(tmp_path, "toy")
    assert len(records) == 1 and str(settings["learning_rate"]) == "0.05"
    assert metrics["train/loss"] == list(enumerate(toy.column(run), 1))
    assert metrics["train/twice"] == [(step, 2 * step) for step in range(1, 6)]
    assert [step for step, _ in metrics["eval/loss"]] == [3, 5]


def test_every_tracker_gets_the_samples_of_training_and_of_evaluation(stores, tmp_path):
    readers, t = {name: reader(name) for name in TRACKERS}, talker()
    adapter = jl.init_adapter(t.model, jl.LoraConfig(r=2, lora_alpha=4, target_modules=["v_proj"]))
    prompts = jl.load_data(["Which river?"], t.tokenizer, objective="grpo")
    answers = jl.load_data([{"prompt": "Which hill?", "completion": " Ben."}], t.tokenizer)
    grpo = jl.objectives.GRPO(reward=lambda completions: [0.0, 1.0], generations=2, max_new_tokens=2)
    for project, data, options, words in [
        ("grpo", prompts, {"objective": grpo}, ["Which river?", "advantage"]),
        ("sft", answers, {"eval_data": answers, "metrics": ["exact_match"]}, ["Which hill?", "Ben."]),
    ]:
        out = tmp_path / project
        config = jl.TrainConfig(steps=1, devices=1, progress=False, out=out, report_to=list(TRACKERS), project=project)
        jl.train(t.model, adapter, data, config, **options)
        for name, read in readers.items():
            _, settings, _, samples = read(out, project)
            assert settings["objective"] == project and all(word in samples for word in words), name


def test_steps_that_a_kill_repeats_are_sent_once_and_a_late_tracker_gets_the_whole_run(stores, tmp_path):
    read = reader("tensorboard")
    toy.train(out=tmp_path / "a", save_every=2, tensorboard=True, callbacks=toy.stop_at(3))
    shutil.rmtree(tmp_path / "a/checkpoints/step-00000003")
    toy.train(out=tmp_path / "a", save_every=2, tensorboard=True)
    toy.train(out=tmp_path / "b")
    assert not (tmp_path / "b/trackers.json").exists()
    toy.train(out=tmp_path / "b", report_to="tensorboard")
    for out in "ab":
        assert [step for step, _ in read(tmp_path / out, None)[2]["train/loss"]] == [1, 2, 3, 4, 5]


def test_the_stored_record_of_what_was_sent_is_taken_up(stores, tmp_path):
    read, stored = reader("tensorboard"), Path(__file__).parents[1] / "stored/trackers-v1/trackers.json"
    toy.train(out=tmp_path, callbacks=toy.stop_at(3))
    shutil.copy(stored, tmp_path)
    toy.train(out=tmp_path, report_to="tensorboard")
    assert [step for step, _ in read(tmp_path, None)[2]["train/loss"]] == [4, 5]
    assert json.loads((tmp_path / "trackers.json").read_text())["id"] == json.loads(stored.read_text())["id"]


def test_a_full_disk_ends_no_run_and_the_steps_are_sent_later(stores, tmp_path, monkeypatch, caplog):
    read, writer = reader("tensorboard"), pytest.importorskip("tensorboardX.record_writer").RecordWriter

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        fill = toy.at(2, lambda _: patch.setattr(writer, "write", full))
        assert toy.train(out=tmp_path, tensorboard=True, callbacks=fill).status == "finished"
    assert caplog.text.count("No space left") == 1 and "Run the same command" in caplog.text
    toy.train(out=tmp_path, tensorboard=True)
    assert {step for step, _ in read(tmp_path, None)[2]["train/loss"]} == {1, 2, 3, 4, 5}


def test_a_store_that_cannot_be_opened_ends_no_run(stores, tmp_path, monkeypatch, caplog):
    reader("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://store")
    assert toy.train(report_to="mlflow").status == "finished"
    assert "The tracker mlflow failed" in caplog.text


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path, monkeypatch, caplog):
    reader("tensorboard")
    released = threading.Event()
    monkeypatch.setattr(Tensorboard, "log", lambda *_: released.wait())
    monkeypatch.setattr(tracking, "_FINISH_SECONDS", 0.01)
    assert toy.train(out=tmp_path, tensorboard=True).status == "finished" and "may lack" in caplog.text
    released.set()


def test_no_client_is_touched_unless_it_is_named(tmp_path, monkeypatch):
    for kind in TRACKERS.values():
        monkeypatch.setitem(sys.modules, kind.module, None)
    assert toy.train(out=tmp_path, report_to="none").status == "finished"
    with pytest.raises(jl.InputError, match="report_to is 'all'; choose one of"):
        jl.TrainConfig(report_to="all")
