"""What a benchmark is made of. bench/__main__.py shows how to write one."""

from bench.harness.spec import Benchmark, Contestant, Job, Options, Skip, Target, Timing

__all__ = ["Benchmark", "Contestant", "Job", "Options", "Skip", "Target", "Timing"]
