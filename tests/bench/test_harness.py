import json
import sys
import threading
import types

import pytest

from bench import __main__ as command
from bench.harness import Benchmark, Options, Target, machine, report, runner, verdict
from tests.bench import toy

TOY = "tests.bench.toy"


def run_toy(folder, only=(), repeats=1, **options):
    return runner.run(TOY, toy.BENCHMARK.select(only), Options(**options), repeats=repeats, logs=folder)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return run_toy(tmp_path_factory.mktemp("logs"), repeats=2, model="m")


def column(result, name, key):
    return [run[key] for run in result["contestants"][name]["runs"]]


def test_contestants_take_turns_in_processes_of_their_own(result):
    assert column(result, "jaxlora", "turn") == [0, 3]
    assert column(result, "peer-big", "turn") == [1, 2]
    for key in ("pid", "cache"):
        assert len({*column(result, "jaxlora", key), *column(result, "peer-big", key)}) == 4
    assert column(result, "jaxlora", "flag") == ["set", "set"]
    assert column(result, "peer-big", "flag") == [None, None]


def test_peak_memory_is_the_contestants_own(result):
    small, big = (max(column(result, name, "host GB")) for name in ("jaxlora", "peer-big"))
    assert small < 0.08
    assert big - small == pytest.approx(0.1, abs=0.02)


def test_the_report_has_the_figures_the_target_and_the_skips(result, tmp_path):
    text = report.write(result, tmp_path)
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["jaxlora / peer-big", "speed", "3x", "at least 2x", "met"] in cells
    assert "peer-absent skipped: not installed: a_package_that_is_not_installed" in text
    assert "peer-declines skipped: needs a GPU" in text
    assert "loss agrees" in text
    saved = json.loads((tmp_path / f"{TOY}.json").read_text())
    assert saved["sound"] and saved["setup"] == {"model": "m"} and "jax" in saved["machine"]["versions"]
    assert (tmp_path / f"{TOY}.png").read_bytes().startswith(b"\x89PNG")


def test_one_that_hangs_is_stopped_and_results_are_handed_over_as_they_come(tmp_path):
    seen, chosen = [], toy.BENCHMARK.select(["hangs", "slow"])
    result = runner.run(TOY, chosen, Options(), repeats=1, logs=tmp_path, seconds=15, so_far=seen.append)
    assert "stopped after 5 s" in result["contestants"]["hangs"]["failed"] and not result["sound"]
    assert [list(each["contestants"]) for each in seen] == [["hangs"], ["hangs", "slow"]]
    assert column(result, "slow", "speed") == [1]


def test_a_crash_is_reported_and_the_others_still_run(tmp_path):
    result = run_toy(tmp_path, only=["crashes", "jaxlora"])
    assert "RuntimeError: it broke" in result["contestants"]["crashes"]["failed"]
    assert column(result, "jaxlora", "speed") == [30]
    assert not result["sound"]
    assert "not measured" in report.markdown(result)


def test_a_slow_contestant_runs_once_and_shows_no_spread(tmp_path):
    result = run_toy(tmp_path, only=["slow", "jaxlora"], repeats=2)
    assert [len(column(result, name, "speed")) for name in ("jaxlora", "slow")] == [2, 1]
    rows = {line.split()[1]: line for line in reversed(report.markdown(result).splitlines()) if line.startswith("|")}
    assert "±" in rows["jaxlora"] and "±" not in rows["slow"]


def test_a_preparation_that_declines_skips_everyone(tmp_path):
    result = run_toy(tmp_path, model="unavailable")
    assert {row["skipped"] for row in result["contestants"].values()} == {"no such model"}
    assert result["sound"] is None and "UNCHECKED" in report.markdown(result)


def judge(runs, targets=(), cases=None):
    rows = {name: {"case": (cases or {}).get(name, ""), "runs": each} for name, each in runs.items()}
    return verdict.judge(Benchmark(contestants=[], metric="speed", targets=targets), rows)


@pytest.mark.parametrize(
    ("loss", "sound"),
    [([2.0, 1.0005], True), ([2.0, 1.01], False), ([2.0, float("nan")], False), ([2.0], False), ([], False)],
)
def test_every_loss_of_every_run_must_agree(loss, sound):
    good = {"loss": [2.0, 1.0]}
    assert judge({"ours": [good, good], "peer": [good, {"loss": loss}]})["sound"] == sound


def test_cases_are_not_compared_with_each_other():
    runs = {"short": [{"loss": 1}], "long": [{"loss": 2}]}
    assert judge(runs, cases={"long": "long"})["sound"] is None
    assert judge(runs | {"peer": [{"loss": 1}]}, cases={"long": "long"})["sound"] is True


def test_targets_use_medians_and_the_best_peer():
    runs = {
        "ours": [{"speed": speed, "GB": 1.0} for speed in (10, 12, 500)],
        "peer-fast": [{"speed": 8, "GB": 4.0}],
        "peer-lean": [{"speed": 2, "GB": 2.0}],
    }
    targets = [
        Target("ours", "peer-*", at_least=2),
        Target("ours", "peer-*", metric="GB", at_most=0.65),
        Target("ours", metric="GB", at_most=0.5),
        Target("ours", "nobody", at_least=1),
    ]
    judged = judge(runs, targets)
    assert judged["contestants"]["ours"]["summary"]["speed"] == {"median": 12, "min": 10, "max": 500}
    assert [(each["peer"], each["value"], each["met"]) for each in judged["targets"]] == [
        ("peer-fast", 1.5, False),
        ("peer-lean", 0.5, True),
        (None, 1.0, False),
        ("nobody", None, None),
    ]


def test_gpu_utilisation_is_that_of_the_busiest_gpu_after_warm_up(monkeypatch):
    asked, sampled = [], threading.Event()

    def rates(handle):
        asked.append(handle)
        if len(asked) > 4:
            sampled.set()
        return types.SimpleNamespace(gpu=[10, 80][handle])

    nvml = {"nvmlInit": lambda: None, "nvmlDeviceGetCount": lambda: 2, "nvmlDeviceGetHandleByIndex": int}
    monkeypatch.setitem(sys.modules, "pynvml", types.SimpleNamespace(**nvml, nvmlDeviceGetUtilizationRates=rates))
    watch = machine.GpuWatch(interval=0.001)
    assert sampled.wait(30)
    assert watch.stop(since=0) == {"GPU %": 80}
    assert watch.stop(since=float("inf")) == {}


@pytest.mark.parametrize("name", runner.names())
def test_benchmarks_are_well_formed(name):
    benchmark = runner.load(name)
    names = [each.name for each in benchmark.contestants]
    assert runner.about(name) and len(set(names)) == len(names)
    for target in benchmark.targets:
        assert target.contestant in names
        assert target.peer is None or benchmark.select([target.peer])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull"], "no benchmark is called matmull"),
        (["matmul", "--only", "jax,tourch"], "no contestant matches 'tourch'"),
        (["--repeats", "0"], "--repeats must be at least 1"),
        (["--data", "absent.jsonl"], "absent.jsonl is not a file"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err
