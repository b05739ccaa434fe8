"""Kill a run at 300 random moments, harm its checkpoints on the way, and compare it with an unbroken run.

A tiny language model trains with dropout and saves at every step. It restarts at random on one device, on two, or as
two processes of which one is killed. Children are forked from a server that has done the imports but has not started
JAX's backend, which makes each restart cheap. `--only llama` puts `jaxlora train` through 30 kills.

A second run keeps its best adapter and is extended many times. A kill or a full disk cuts off each of its exports.
"""

import collections
import contextlib
import json
import multiprocessing
import random
import signal
import socket
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from bench.harness import Benchmark, Contestant, Job
from bench.soak_models import bigram, child, llama, write_inputs

STEPS_A_KILL = 6  # More than a run advances between two kills, so that the last kill still finds it running.
PATIENCE = 600  # Seconds in which a child must do what is expected of it.
LAYOUTS = {"one device": (1, 1), "two devices": (1, 2), "two processes": (2, 1)}  # Processes, and devices of each.
DAMAGES = ("flipped", "truncated", "removed")
EXPORT_FAULTS = {"kill": (-signal.SIGKILL, ""), "full disk": (1, "Error: Cannot write")}  # Each one's exit and message.
BEST = {"best_metric": "loss", "eval_every": 3}
PROGRAMS = {"bigram": bigram, "llama": llama}
IMPORTS = [
    "bench.soak",
    "jaxlora.cli",
    "jaxlora.models",
    "jaxlora.training.train",
    "jaxlib.mlir.dialects.mhlo",  # JAX and Orbax import this and the next only when they first need them.
    "pydantic.main",
    "orbax.checkpoint",
    "orbax.checkpoint.experimental.v1",
]


class Trainee:
    """One run's folder, and the processes that work in it."""

    def __init__(self, root: Path, name: str, steps: int, program: str) -> None:
        self.root, self.out, self.steps = root, root / name, steps
        self.program = PROGRAMS[program]

    @contextlib.contextmanager
    def started(self, layout: str = "one device", save_every: int = 1, **more: Any) -> Iterator[list[BaseProcess]]:
        processes, devices = LAYOUTS[layout]
        options = {"out": self.out, "steps": self.steps, "devices": devices, "save_every": save_every} | more
        if processes > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                options |= {"coordinator": f"127.0.0.1:{free.getsockname()[1]}", "processes": processes}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(IMPORTS)
        children: list[BaseProcess] = []
        try:
            for rank in range(processes):
                flags = options | {"process_id": rank} if processes > 1 else options
                children.append(context.Process(target=child, args=(self.program, self.root, self.log(rank), flags)))
                children[-1].start()
            yield children
        finally:
            for each in children:
                each.kill()
                each.join()

    def log(self, rank: int) -> Path:
        return self.root / f"log-{rank}.txt"

    def expect(self, process: BaseProcess, rank: int, code: int, last_words: str = "") -> None:
        process.join(PATIENCE)
        said = self.log(rank).read_text().strip()
        if process.exitcode != code or not said.rpartition("\n")[2].startswith(last_words):
            raise RuntimeError(f"Process {rank} should have exited with {code}, not {process.exitcode}:\n{said}")

    def logged(self) -> int:
        """How many steps metrics.jsonl holds."""
        path = self.out / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def wait_for(self, step: int, children: list[BaseProcess]) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.logged() < step:
            for rank, each in enumerate(children):
                if not each.is_alive() or time.monotonic() > deadline:
                    raise RuntimeError(f"Process {rank} did not reach step {step}:\n{self.log(rank).read_text()}")
            time.sleep(0.01)

    def finish(self) -> tuple[bytes, list[tuple[int, float]]]:
        """Run to the end, and give the adapter's bytes and each step's loss."""
        with self.started(save_every=self.steps) as (process,):
            self.expect(process, 0, 0)
        lines = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        (weights,) = (self.out / "adapter").glob("*.safetensors")
        return weights.read_bytes(), [(line["step"], line["loss"]) for line in lines]

    def contents(self, folder: Path | None = None) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in (folder or self.out).rglob("*") if path.is_file()}

    def whole_checkpoints(self) -> list[list[Path]]:
        """The parts of each checkpoint that has them all, the oldest first."""
        found = []
        for first in sorted((self.out / "checkpoints").glob("step-" + "[0-9]" * 8)):
            count = json.loads((first / "jaxlora.json").read_text())["metadata"]["parts"]
            found.append([first, *(first.with_name(f"{first.name}.part-{index}") for index in range(1, count))])
        return [parts for parts in found if all(part.exists() for part in parts)]


def kill(run: Trainee, layout: str, chance: random.Random, *, early: bool, patient: bool) -> list[str]:
    """Start the run and kill one of its processes. The result names what was special about the moment."""
    step, start_up = run.logged() + chance.randint(1, 2), 1.0 if layout == "two processes" else 0.5
    saved = max((parts[0].name for parts in run.whole_checkpoints()), default="")
    with run.started(layout) as children:
        if not early:
            run.wait_for(step, children)
        time.sleep(chance.uniform(0, start_up if early else 0.15))
        victim = chance.randrange(len(children))
        children[victim].kill()
        run.expect(children[victim], victim, -signal.SIGKILL)
        # A patient soak lets the other process notice, save what it can and leave. Otherwise it is killed too.
        if patient := patient and len(children) > 1 and not early:
            run.expect(children[1 - victim], 1 - victim, 1, "Error: ")
    if max((parts[0].name for parts in run.whole_checkpoints()), default="") < saved:
        raise RuntimeError(f"A kill on {layout} lost the checkpoint {saved}.")
    in_a_save = not early and any((run.out / "checkpoints").glob(".step-*"))
    found = {"at start-up": early, "in a save": in_a_save, "survivors that left by themselves": patient}
    return [name for name, true in found.items() if true]


def make_unreadable(run: Trainee, chance: random.Random) -> None:
    """While a file of the newest checkpoint cannot be read, the run must fail and change nothing."""
    paths = pick_files(run.whole_checkpoints()[-1], chance)
    away = {path: path.rename(run.root / f"away-{index}") for index, path in enumerate(paths)}
    for path in paths:
        path.symlink_to(path.name)  # A link to itself fails to open for any user, even root.
    before = run.contents()
    with run.started() as (process,):
        run.expect(process, 0, 1, "Error: Cannot read")
    if run.contents() != before:
        raise RuntimeError(f"The run changed its folder while {paths[0]} could not be read.")
    for path, moved in away.items():
        moved.replace(path)


def damage(run: Trainee, how: str, chance: random.Random) -> None:
    """Damage the newest checkpoint. The run must go on from the one before, and keep all that it replaces."""
    for path in pick_files(run.whole_checkpoints()[-1], chance):
        data = path.read_bytes()
        path.unlink()
        if how != "removed":
            path.write_bytes(bytes(byte ^ 1 for byte in data) if how == "flipped" else data[: len(data) // 2])
    metrics, step = (run.out / "metrics.jsonl").read_bytes(), run.logged() + 1
    with run.started() as (process,):
        run.wait_for(step, [process])
        process.terminate()
        run.expect(process, 0, 128 + signal.SIGTERM)
    if metrics not in run.contents(run.out / "replaced").values():
        raise RuntimeError(f"The metrics from before {path} was {how} have not been kept.")


def pick_files(parts: list[Path], chance: random.Random) -> list[Path]:
    """One part's manifest, or all its files of arrays, since Orbax leaves some that it never reads again."""
    part = chance.choice(parts)
    return chance.choice([[part / "jaxlora.json"], sorted(part.glob("**/d/*"))])


def extend(root: Path, program: str, times: int, chance: random.Random) -> list[str]:
    """Each export, once made again, must equal that of a run that is extended without faults, and be the best yet."""
    plain, run = (Trainee(root, name, 0, program) for name in ("extended", "cut off"))
    faults = chance.sample(list(EXPORT_FAULTS) * -(-times // 2), times)
    for fault in faults:
        plain.steps = run.steps = run.steps + chance.randint(1, 4)
        with plain.started(**BEST) as (process,):
            plain.expect(process, 0, 0)
        whole = {path.name: content for path, content in plain.contents(plain.out / "adapter").items()}
        is_first = not (run.out / "adapter").exists()
        # A later export leaves the tokenizer's files as they are, but always writes the weights, config and card.
        after = chance.randint(0, len(whole) if is_first else min(len(whole), 3))
        with run.started(export_fault=(fault, after), **BEST) as (process,):
            run.expect(process, 0, *EXPORT_FAULTS[fault])
        if is_first and (run.out / "adapter").exists():
            raise RuntimeError(f"A {fault} after {after} file(s) left a part of the first export in its place.")
        with run.started(**BEST) as (process,):
            run.expect(process, 0, 0)
        if {path.name: content for path, content in run.contents(run.out / "adapter").items()} != whole:
            raise RuntimeError(f"At step {run.steps}, the export is not whole after a {fault} after {after} file(s).")
        lines = map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines())
        _, best = min((line["eval_loss"], line["step"]) for line in lines if "eval_loss" in line)
        exported = json.loads((run.out / ".jaxlora-export.json").read_text())["best_step"]
        if exported != best or not (run.out / "checkpoints" / f"step-{best:08d}").exists():
            raise RuntimeError(f"Step {best} is the best, but its checkpoint is gone or step {exported} was exported.")
    return [f"exports cut off by a {fault}" for fault in faults]


def soak(job: Job, *, kills: int = 300, program: str = "bigram") -> dict:
    seed, kills = random.randrange(2**32), 3 if job.quick else kills
    print(f"The seed is {seed}.", flush=True)
    chance, steps, counts = random.Random(seed), STEPS_A_KILL * kills + 40, collections.Counter[str]()
    write_inputs(job.scratch)
    unbroken = Trainee(job.scratch, "unbroken", steps, program).finish()
    run = Trainee(job.scratch, "killed", steps, program)
    for number in range(kills):
        # The short form has one kill of each kind that matters most, and then each kind of harm.
        layout = chance.choices(list(LAYOUTS), [15, 2, 3])[0]
        if job.quick:
            layout = "two processes" if number == 1 else "one device"
        early, patient = not job.quick and chance.random() < 0.2, job.quick or chance.random() < 0.4
        counts.update([layout, *kill(run, layout, chance, early=early, patient=patient)])
        if number == kills - 1 or number % 10 == 9:
            while len(run.whole_checkpoints()) < 2:  # The first kills may all have come before a save.
                counts.update(["extra kills", *kill(run, "one device", chance, early=False, patient=False)])
            make_unreadable(run, chance)
            damage(run, chance.choice(DAMAGES), chance)
            counts.update(["unreadable", "damaged"])
    if run.finish() != unbroken:
        raise RuntimeError(f"The adapter or the losses differ from those of the unbroken run (seed {seed}).")
    set_aside = len(list((run.out / "checkpoints").glob("damaged-*-step-" + "[0-9]" * 8)))
    if set_aside != counts["damaged"]:
        raise RuntimeError(f"{counts['damaged']} checkpoints were damaged, but {set_aside} set aside (seed {seed}).")
    counts.update(extend(job.scratch, program, max(kills // 10, 2), chance))
    return {"kills": kills, **counts, "steps": steps}


BENCHMARK = Benchmark(
    metric="kills",
    contestants=[
        Contestant("jaxlora", soak),
        Contestant("llama", soak, {"kills": 30, "program": "llama"}, default=False),
    ],
    agree={},
    repeats=1,
    default=False,
)
