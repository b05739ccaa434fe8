"""The process in which one contestant, or a benchmark's preparation, runs. Its argument is its scratch folder."""

import json
import sys
from pathlib import Path

from bench.harness import machine, runner
from bench.harness.spec import Job, Skip


def main(scratch: Path) -> None:
    request = json.loads((scratch / runner.REQUEST).read_text())
    fields = request["job"]
    job = Job(scratch=scratch, **fields | {key: Path(fields[key]) for key in ("inputs", "data") if fields[key]})
    benchmark = runner.load(request["benchmark"])
    try:
        if request["contestant"] is None:
            values = dict(benchmark.prepare(job) or {})
        else:
            contestant = next(each for each in benchmark.contestants if each.name == request["contestant"])
            watch = machine.GpuWatch()
            values = dict(contestant.run(job, **contestant.settings))
            for key, value in (watch.stop(job.steady_since) | machine.peak_memory()).items():
                values.setdefault(key, value)
        reply = {"values": values}
    except Skip as reason:
        reply = {"skipped": str(reason)}
    (scratch / runner.REPLY).write_text(json.dumps(reply, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
