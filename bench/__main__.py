'''Measure jaxlora beside its peers: `python -m bench [NAME ...]`. `--list` shows the names and the contestants.

Every contestant runs in a process of its own, in turn with the others, `--repeats` times. The results are printed
and written to `--out` as NAME.md, NAME.json and NAME.png. The exit status is 1 if a contestant fails or if results
that must agree do not; a missed target is reported and is not an error.

To add a benchmark, put a module in bench/ that defines BENCHMARK. Import JAX, torch and other heavy packages inside
the functions, so that a contestant's time and memory are its own:

    """What is measured, in one line."""

    from bench.harness import Benchmark, Contestant, Job, Target

    def prepare(job: Job) -> None:             # Optional. Runs once, in its own process.
        write_inputs(job.inputs / "inputs.npz", rows=8 if job.quick else 4096)

    def ours(job: Job, *, batch: int) -> dict:
        import jax
        step = build_step(job.inputs / "inputs.npz", batch)
        timing = job.time(lambda: jax.block_until_ready(step()), calls=10)
        return {"samples/s": batch / timing.seconds, "compile s": timing.warm_up, "loss": float(timing.first)}

    BENCHMARK = Benchmark(
        metric="samples/s",
        prepare=prepare,
        contestants=[
            Contestant("jaxlora", ours, {"batch": 16}),
            Contestant("torch", theirs, {"batch": 16}, needs=["torch"]),
            Contestant("torch-compile", theirs, {"batch": 16, "compile": True}, needs=["torch"], default=False),
        ],
        targets=[Target("jaxlora", "torch*", at_least=2)],
    )

A contestant returns a dict: numbers become columns, and anything else is kept in the JSON file. The harness adds
"process s", "host GB" and, on a GPU, "device GB" and "GPU %". See bench/harness/spec.py for every field.
'''

import argparse
import functools
import sys
from pathlib import Path

from bench.harness import Options, report, runner


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__.partition("\n\nTo add")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="benchmarks to run (default: the standard suite)")
    parser.add_argument("--data", type=Path, metavar="FILE", help="your examples (default: generated ones)")
    parser.add_argument("--model", metavar="M", help="a Hub id or a folder (default: SmolLM2-135M-Instruct)")
    parser.add_argument("--repeats", type=int, metavar="N", help="runs of each contestant (default: 3; 1 with --quick)")
    parser.add_argument("--updates", type=int, metavar="N", help="timed updates in the training benchmarks")
    parser.add_argument(
        "--seconds", type=float, metavar="S", help="a limit on each benchmark (default: its own, if any)"
    )
    parser.add_argument("--only", default="", metavar="CONTESTANT,...", help="names or patterns, such as 'trl-*'")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and a random model: a check, not a result")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="where results go")
    parser.add_argument("--list", action="store_true", help="show benchmarks and contestants, and run nothing")
    args = parser.parse_args(arguments)
    if unknown := sorted(set(args.names) - set(runner.names())):
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(runner.names())}")
    if args.data and not args.data.is_file():
        parser.error(f"--data: {args.data} is not a file")
    for flag in ("repeats", "updates", "seconds"):
        if getattr(args, flag) is not None and getattr(args, flag) < 1:
            parser.error(f"--{flag} must be at least 1")
    args.names = args.names or [name for name in runner.names() if args.list or runner.load(name).default]
    args.only = [pattern for pattern in args.only.split(",") if pattern]
    for pattern in args.only:
        if not any(runner.load(name).select([pattern]) for name in args.names):
            parser.error(f"--only: no contestant matches {pattern!r}; --list shows them")
    return args


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    if args.list:
        print("\n".join(report.listing(name, runner.about(name), runner.load(name)) for name in args.names))
        return 0
    options = Options(data=args.data and args.data.resolve(), model=args.model, updates=args.updates, quick=args.quick)
    repeats = args.repeats or (1 if args.quick else 3)
    failed = False
    for name in args.names:
        if contestants := runner.load(name).select(args.only):
            limits = {"repeats": repeats, "seconds": args.seconds}
            so_far = functools.partial(report.write_json, folder=args.out)
            result = runner.run(name, contestants, options, logs=args.out / "logs", so_far=so_far, **limits)
            print(report.write(result, args.out), flush=True)
            failed |= result["sound"] is False
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
