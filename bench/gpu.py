"""Everything that needs a GPU, within 10 minutes: the tests, then training and decoding beside compiled PEFT.

The model has the shapes of Llama 3.1 8B and random weights, so nothing is downloaded. It is also timed without
determinism, in float16 and with GRPO. A mixture of experts and a hybrid have the first layers of Qwen3-30B-A3B and of
Qwen3.5-9B. It needs a GPU of 80 GB, CUDA builds of JAX and torch, transformers, PEFT, pytest, nvidia-ml-py for the
utilisation, and 27 GB in $TMPDIR. For a smaller GPU, add `--only 'tests,*-1b'`. With --quick it runs tiny shapes, on a
CPU too.

Training is timed on uneven and on dense examples, in tokens a second and as a share of the card's matmul rate. `--list`
shows further parts, and `--seconds` allows more time. bench-results/gpu.json is rewritten after each part, and a part
that fails does not stop the rest.
"""

import dataclasses
import importlib.util
import math
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from bench import decode, grpo
from bench.harness import Benchmark, Contestant, Job, Skip, Target
from bench.lm import generated, ours, peers
from bench.lm import work as shared
from bench.lm.published import PUBLISHED
from jaxlora.device_memory import COMMAND_MEMORY_SHARE

SIZES = ("8b", "1b")
# PEFT's slots in a micro-batch: as many as leave room in 80 GB without recomputing anything.
PEFT_SLOTS = {"8b": 4096, "1b": 8192}
AS_THE_COMMANDS = {"XLA_CLIENT_MEM_FRACTION": str(COMMAND_MEMORY_SHARE)}
XLA_DEFAULTS = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true --xla_gpu_dot_merger_threshold_mb=64"}
# Time grows in step with depth, so a few layers tell as much as a model that would take minutes to write.
FAMILIES = {
    "experts": PUBLISHED["qwen3-30b-a3b"] | {"num_hidden_layers": 4},
    "hybrid": PUBLISHED["qwen3.5-9b"] | {"num_hidden_layers": 8},
}
_TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
TINY = {
    "experts": _TINY | {"num_hidden_layers": 1, "num_experts": 16, "moe_intermediate_size": 16},
    "hybrid": _TINY | {"num_hidden_layers": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}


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
    together = ["-n", "12"] if importlib.util.find_spec("xdist") and not job.quick else []
    files = "tests/test_accelerator.py", "tests/test_accelerator_families.py"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", *files, f"--junitxml={report}"]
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


def without_determinism(job: Job, *, name: str) -> dict:
    work = shared.load(job, name)
    return ours.time_training(job, work, *ours.load(work, deterministic=False))


def in_float16(job: Job, *, name: str) -> dict:
    """The time includes the updates that are done again at a lower loss scale."""
    work = dataclasses.replace(shared.load(job, name), dtype="float16")
    return ours.time_training(job, work, *ours.load(work))


def family(job: Job, *, name: str) -> dict:
    """The uneven examples, with the command's default adapter. The model is written only if this part runs."""
    import jaxlora as jl
    from jaxlora.models.default_lora import default_lora

    values, started = FAMILIES[name] | (TINY[name] if job.quick else {}), time.time()
    generated.write_weights(values, job.scratch / "model")
    job.started += time.time() - started
    work = shared.load(job, "uneven-8b")
    model = jl.load_model(job.scratch / "model", dtype=work.dtype)
    adapter = jl.init_adapter(model, default_lora(model.config))
    figures = ours.time_training(job, work, model, adapter)
    del figures["matmul %"]  # It counts Llama's weights.
    return figures | {"adapter M": sum(math.prod(each.shape) for each in adapter.tensors().values()) / 1e6}


def rollouts(job: Job, *, name: str) -> dict:
    """Steps of GRPO, each with 8 answers of 256 tokens to 8 prompts of 256. The first compiles, and is left out."""
    import jaxlora as jl

    work = dataclasses.replace(shared.load(job, name), batch_size=2 if job.quick else 8, updates=3)
    length, reward, ends = 4 if job.quick else 256, grpo.Tally(), []
    prompts = shared.random_tokens(work, work.batch_size * work.updates, length).tolist()
    data = jl.load_data([{"input_ids": prompt} for prompt in prompts], objective="grpo")
    objective = jl.objectives.GRPO(reward=reward, generations=grpo.GENERATIONS, max_new_tokens=length)

    def note(run: jl.Run) -> None:
        ends.append(time.perf_counter())
        if run.step == 1:
            job.steady()

    timed = jl.train(*ours.load(work), data, ours.config(work), objective=objective, callbacks=[note]).history[1:]
    figures = reward.figures(ends) | {"sampling s": sum(each["sampling_seconds"] for each in timed) / len(timed)}
    return figures | {"tokens/s": figures["tokens"][-1] / figures["s a step"]}


def contestants(size: str) -> list[Contestant]:
    """The most telling come first, in case time runs out."""

    def own(label: str, work: str, run: object = ours.train, env: dict | None = None, reads: str = "") -> Contestant:
        case = f"{work}-{size}"
        settings = {"env": AS_THE_COMMANDS | (env or {}), "case": case, "default": size == "8b" and not env}
        return Contestant(f"{label}-{case}", run, {"name": f"{reads or work}-{size}"}, **settings)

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
        own("nondeterministic", "uneven", without_determinism),
        *(
            Contestant(f"jaxlora-{name}", family, {"name": name}, env=AS_THE_COMMANDS, case=name)
            for name in (FAMILIES if size == "8b" else ())
        ),
        own("float16", "uneven", in_float16),
        own("jaxlora", "grpo", rollouts, reads="decode"),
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
        Target(uneven, f"nondeterministic-uneven-{size}"),
        Target(f"float16-uneven-{size}", uneven),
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
    seconds=585,
    contestants=[Contestant("tests", tests, needs=["pytest"], case="tests"), *contestants("8b"), *contestants("1b")],
    targets=[each for size in SIZES for each in targets(size)],
)
