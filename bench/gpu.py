"""Everything that needs a GPU, within 8 minutes: the tests, then training and decoding beside compiled PEFT.

The model has the shapes of Llama 3.1 8B and random weights, so nothing is downloaded. It needs a GPU of 80 GB, CUDA
builds of JAX and torch, transformers, PEFT, pytest, nvidia-ml-py for the utilisation, and 19 GB in $TMPDIR. For a
smaller GPU, add `--only 'tests,*-1b'`. With --quick it runs a tiny shape, on a CPU too.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from bench import decode
from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import ours, peers
from bench.lm import work as shared
from jaxlora.device_memory import COMMAND_MEMORY_SHARE

SIZES = ("8b", "1b")
# PEFT's slots in a micro-batch: as many as leave room in 80 GB without recomputing anything.
PEFT_SLOTS = {"8b": 4096, "1b": 8192}
AS_THE_COMMANDS = {"XLA_CLIENT_MEM_FRACTION": str(COMMAND_MEMORY_SHARE)}
XLA_DEFAULTS = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true --xla_gpu_dot_merger_threshold_mb=64"}


def prepare(job: Job) -> dict:
    import jax

    if jax.default_backend() != "gpu" and not job.quick:
        raise Skip("JAX sees no GPU; install the cuda or cuda13 extra")
    for size in SIZES:
        common = {"model": "random-tiny" if job.quick else f"random-{size}", "updates": job.updates or 6}
        shared.create(job, f"decode-{size}", trained=True, **common)
        shared.with_random_tokens(
            shared.create(job, f"dense-{size}", batch_size=8, **common), 16 if job.quick else 1024
        )
        work = shared.create(job, f"uneven-{size}", batch_size=32, **common)
        work = shared.with_uneven_tokens(work, 8 if job.quick else 340)
    return shared.describe(job, work) | {"model": "random weights in the shapes of Llama 3.1 8B and Llama 3.2 1B"}


def tests(job: Job) -> dict:
    """On a CPU they are all skipped, which the figures show."""
    report = job.scratch / "tests.xml"
    together = ["-n", "6"] if importlib.util.find_spec("xdist") and not job.quick else []
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/test_accelerator.py", f"--junitxml={report}"]
    status = subprocess.run([*command, *together], cwd=Path(__file__).parents[1], check=False).returncode
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.attrib["name"] for case in cases if {"failure", "error"} & {each.tag for each in case}]
    if status:
        raise RuntimeError(f"pytest ended with status {status}; failed: {', '.join(failed)}")
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"tests passed": len(cases) - skipped, "tests skipped": skipped}


def plan(job: Job, *, name: str) -> dict:
    """What `plan` promises for this machine, under the name of the figure that training measures."""
    import jaxlora as jl

    work = shared.load(job, name)
    found = jl.plan(work.model, ours.load_data(work), ours.config(work), dtype=work.dtype)
    return {"device GB": found.device_bytes / 1e9, "plan": found.to_dict()}


def contestants(size: str) -> list[Contestant]:
    """The most telling come first, in case time runs out."""

    def own(label: str, work: str, run: object = ours.train, env: dict | None = None) -> Contestant:
        case = f"{work}-{size}"
        settings = {"env": AS_THE_COMMANDS | (env or {}), "case": case, "default": size == "8b" and not env}
        return Contestant(f"{label}-{case}", run, {"name": case}, **settings)

    def peer(label: str, work: str, run: object, *, usual: bool = True, **settings: object) -> Contestant:
        case = f"{work}-{size}"
        return peers.contestant(
            f"{label}-{case}", run, case=case, name=case, default=usual and size == "8b", **settings
        )

    def training(work: str) -> list[Contestant]:
        return [
            own("jaxlora", work),
            peer("peft-compiled", work, peers.peft_loop, slots=PEFT_SLOTS[size], compile="layers"),
            peer("peft-defaults", work, peers.peft_loop, usual=False, slots=PEFT_SLOTS[size] // 2),
            own("xla-defaults", work, env=XLA_DEFAULTS),
        ]

    return [
        *training("uneven"),
        *training("dense"),
        own("plan", "uneven", plan),
        own("jaxlora", "decode", decode.with_jaxlora),
        peer("transformers-merged", "decode", decode.with_transformers),
        peer("transformers-compiled", "decode", decode.with_transformers, usual=False, compile=True),
    ]


def targets(size: str) -> list[Target]:
    uneven, decoding = f"jaxlora-uneven-{size}", (f"jaxlora-decode-{size}", f"transformers-*-decode-{size}")
    return [
        Target(uneven, f"peft-compiled-uneven-{size}", at_least=1.5),
        Target(uneven, metric="GPU %", at_least=80),
        Target(uneven, f"plan-uneven-{size}", metric="device GB", at_least=0.9),
        Target(uneven, f"plan-uneven-{size}", metric="device GB", at_most=1.1),
        Target(uneven, f"peft-compiled-uneven-{size}", metric="start-up s"),
        Target(f"jaxlora-dense-{size}", f"peft-compiled-dense-{size}"),
        *(Target(*decoding, metric=speed) for speed in decode.SPEEDS),
    ]


BENCHMARK = Benchmark(
    metric="tokens/s",
    prepare=prepare,
    agree=shared.AGREE,
    repeats=1,
    default=False,
    seconds=465,
    contestants=[Contestant("tests", tests, needs=["pytest"], case="tests"), *contestants("8b"), *contestants("1b")],
    targets=[each for size in SIZES for each in targets(size)],
)
