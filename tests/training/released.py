"""The runs in tests/stored/runs-v1, which version 1 stopped after two of their four steps.

`python -m tests.training.released FOLDER NAME [PORT RANK]` makes one with the jaxlora that is installed.
"""

import functools
import sys
import tempfile
from pathlib import Path

import jaxlora as jl
from tests import tiny
from tests.objectives.packed import pairs

TEXTS = [{"input_ids": list(range(3 + n, 12 + 3 * n))} for n in range(6)]
RUNS = {
    "dora": {"lora": {"use_dora": True}},
    "dpo": {"objective": "dpo"},
    "reward": {"objective": "reward"},
    "nf4": {"quantize": "nf4"},
    "int8": {"quantize": "int8"},
    "16-bit": {"saved_as": "bfloat16"},
    "two-processes": {},
}


@functools.cache
def base(saved_as, quantize):
    with tempfile.TemporaryDirectory() as folder:
        jl.save_model(tiny.tiny_model(), folder, dtype=saved_as)
        return jl.load_model(folder, quantize=quantize)


def train(name, out, steps, devices=1):
    run = RUNS[name]
    objective, model = run.get("objective", "sft"), base(run.get("saved_as"), run.get("quantize"))
    adapter = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=["v_proj"], **run.get("lora", {})))
    data = jl.load_data(TEXTS if objective == "sft" else pairs())
    config = jl.TrainConfig(
        steps=steps, batch_size=4, learning_rate=0.01, row_length=64, devices=devices, out=out, progress=False
    )
    return jl.train(model, adapter, data, config, objective=objective)


if __name__ == "__main__":
    folder, name, *job = sys.argv[1:]
    if job:
        jl.parallel.start_distributed(coordinator=f"127.0.0.1:{job[0]}", processes=2, process_id=int(job[1]))
    train(name, Path(folder) / name, steps=2, devices=None)
