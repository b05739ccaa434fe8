"""Kill a training process at 50 random moments, restart it each time, and compare the adapter with an unbroken run's.

It trains a tiny language model with dropout, saves at every step, and restarts on 1 or 2 devices at random. Children
are forked from a server that has done the imports, which is what makes so many restarts affordable.
"""

import json
import multiprocessing
import random
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from bench.harness import Benchmark, Contestant, Job
from bench.lm import generated

STEPS_A_KILL = 4
PATIENCE = 300  # Seconds in which a child must report its next step.


def child(root: Path, name: str, steps: int, devices: int, pipe: Connection) -> None:
    import jax

    import jaxlora as jl

    jl.parallel.use_cpu_devices(devices)
    jl.parallel.use_deterministic_kernels()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(root / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model = jl.load_model(root / "model")
    adapter = jl.init_adapter(model, jl.LoraConfig(r=4, lora_dropout=0.1, target_modules=["v_proj"]))
    rows = np.random.default_rng(0).integers(3, 500, (23, 16)).tolist()
    data = jl.load_data([{"input_ids": row[: 6 + index % 11]} for index, row in enumerate(rows)], progress=False)
    options = {"batch_size": 5, "learning_rate": 1e-2, "schedule": "cosine", "row_length": 16, "progress": False}
    config = jl.TrainConfig(steps=steps, out=root / name, save_every=1, keep=2, reproducible=True, **options)
    pipe.send(0)
    jl.train(model, adapter, data, config, callbacks=[lambda run: pipe.send(run.step)])


def run(root: Path, name: str, steps: int, devices: int, kill: tuple[int, float] | None = None) -> list[float]:
    """One process, and when it reported each step. `kill` is a step to wait for, and then a delay."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxlora.training", "orbax.checkpoint.experimental.v1"])
    reader, writer = context.Pipe(duplex=False)
    process, times = context.Process(target=child, args=(root, name, steps, devices, writer)), []
    process.start()
    writer.close()
    try:
        while reader.poll(PATIENCE):
            step = reader.recv()
            times.append(time.monotonic())
            if kill and step >= kill[0]:
                time.sleep(kill[1])
                break
    except EOFError:
        process.join()
    finally:
        process.kill()
        process.join()
    if process.exitcode != (-signal.SIGKILL if kill else 0):
        raise RuntimeError(f"A child that was {'' if kill else 'not '}to be killed exited with {process.exitcode}.")
    return times


def results(out: Path) -> tuple[bytes, list[tuple[int, float]]]:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return (out / "adapter" / "adapter_model.safetensors").read_bytes(), [(x["step"], x["loss"]) for x in lines]


def soak(job: Job, *, kills: int = 50) -> dict:
    seed, kills, root = random.randrange(2**32), 3 if job.quick else kills, job.scratch
    chance, steps = random.Random(seed), STEPS_A_KILL * kills + 40
    generated.write_model("random-tiny", root / "model")
    step_seconds = float(np.median(np.diff(run(root, "unbroken", steps, 1))))

    in_a_save, starting = 0, 0
    for number in range(1, kills + 1):
        # One kill in five comes while the process is restoring or compiling.
        early = chance.random() < 0.2
        moment = (0, chance.uniform(0, 0.5)) if early else (STEPS_A_KILL * number, chance.uniform(0, 2 * step_seconds))
        run(root, "killed", steps, 1 if job.quick else chance.choice([1, 2]), moment)
        in_a_save += any((root / "killed" / "checkpoints").glob(".step-*")) and not early
        starting += early
    run(root, "killed", steps, 1)

    if results(root / "killed") != results(root / "unbroken"):
        raise RuntimeError(f"The adapter or the losses differ from those of the unbroken run (seed {seed}).")
    if damaged := list((root / "killed" / "checkpoints").glob("damaged-*")):
        raise RuntimeError(f"A kill left a damaged checkpoint: {damaged[0].name} (seed {seed}).")
    return {"kills": kills, "in a save": in_a_save, "at start-up": starting, "steps": steps}


BENCHMARK = Benchmark(metric="kills", contestants=[Contestant("jaxlora", soak)], agree={}, repeats=1, default=False)
