"""The machine's matrix-multiplication rate, which bounds the speed of training: float32 on a CPU, bf16 on a GPU."""

from bench.harness import Benchmark, Contestant, Job, Target
from bench.lm import peers
from bench.lm.matmul_rate import best_rate, jax_rate, operands


def with_jax(job: Job) -> dict:
    return {"GFLOP/s": jax_rate(job) / 1e9}


def with_torch(job: Job, *, onednn: bool) -> dict:
    import torch

    device = peers.set_up(onednn=onednn)
    gpu = device != "cpu"
    left, right = (torch.tensor(each).to(device, torch.bfloat16 if gpu else None) for each in operands(job, gpu))
    return {"GFLOP/s": best_rate(job, lambda: peers.wait(left @ right), len(left)) / 1e9}


BENCHMARK = Benchmark(
    metric="GFLOP/s",
    contestants=[
        Contestant("jax", with_jax),
        Contestant("torch", with_torch, {"onednn": False}, needs=["torch"]),
        Contestant("torch-onednn", with_torch, {"onednn": True}, needs=["torch"]),
    ],
    targets=[Target("jax", "torch"), Target("jax", "torch-onednn")],
)
