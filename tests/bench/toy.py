"""A benchmark that does no work, for testing the harness."""

import os
import time

from bench.harness import Benchmark, Contestant, Job, Skip, Target


def prepare(job: Job) -> dict:
    if job.model == "unavailable":
        raise Skip("no such model")
    (job.inputs / "turns").touch()
    return {"model": job.model}


def play(job: Job, *, speed: float, megabytes: int = 0) -> dict:
    ballast = b"x" * (megabytes * 10**6)
    turns = job.inputs / "turns"
    turn = len(turns.read_text())
    turns.write_text("x" * (turn + 1))
    return {"speed": speed, "loss": [1.0, 0.5], "turn": turn, "pid": os.getpid(), "bytes": len(ballast)} | {
        "flag": os.environ.get("TOY_FLAG"),
        "cache": os.environ["JAXLORA_CACHE"],
    }


def crash(job: Job) -> dict:
    raise RuntimeError("it broke")


def hang(job: Job) -> dict:
    time.sleep(600)
    return {}


def decline(job: Job) -> dict:
    raise Skip("needs a GPU")


BENCHMARK = Benchmark(
    metric="speed",
    prepare=prepare,
    contestants=[
        Contestant("jaxlora", play, {"speed": 30}, env={"TOY_FLAG": "set"}),
        Contestant("peer-big", play, {"speed": 10, "megabytes": 100}),
        Contestant("peer-absent", play, {"speed": 99}, needs=["a_package_that_is_not_installed"]),
        Contestant("peer-declines", decline),
        Contestant("crashes", crash, default=False),
        Contestant("hangs", hang, default=False),
        Contestant("slow", play, {"speed": 1}, default=False, repeats=1),
    ],
    targets=[Target("jaxlora", "peer-*", at_least=2)],
)
