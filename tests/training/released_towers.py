"""The saves in tests/stored/towers-v1, from a version that left out an adapter's weights for a vision tower.

Each has made one of its two steps. ended.npz is the adapter that the run then ended with.
"""

import dataclasses

import jaxlora as jl

RECORDS = [{"prompt": f"{n} + 1 =", "completion": f" {n + 1}"} for n in range(4)]
CONFIG = jl.TrainConfig(steps=2, batch_size=2, learning_rate=1e-2, row_length=32, devices=1, progress=False)


def inputs(folder):
    model = jl.load_model(folder / "model")
    return model, jl.load_adapter(folder / "peft", model), jl.load_data(RECORDS, jl.load_tokenizer(folder / "model"))


def train(model, adapter, data, out):
    return jl.train(model, adapter, data, dataclasses.replace(CONFIG, out=out))
