"""A regression problem that compiles in a moment, and tiny text data."""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxlora as jl
from jaxlora.objectives import Loss

_random = np.random.default_rng(0)
MODEL = {"W": _random.normal(size=(6, 3)).astype(np.float32)}
ADAPTER = {"A": _random.normal(size=(6, 2)).astype(np.float32), "B": np.zeros((2, 3), np.float32)}


def examples(count, seed=1):
    x = np.random.default_rng(seed).normal(size=(count, 6)).astype(np.float32)
    return {"x": x, "y": x @ MODEL["W"] + x[:, :1]}


DATA, HELD_OUT = examples(10), examples(4, seed=2)


def squared_error(model, adapter, batch, key):
    errors = batch["x"] @ (model["W"] + adapter["A"] @ adapter["B"]) - batch["y"]
    return Loss(jnp.sum(errors**2), len(errors), {"absolute": jnp.abs(errors).sum()})


def with_dropout(model, adapter, batch, key):
    kept = 1 if key is None else jax.random.bernoulli(key, 0.8, batch["x"].shape) / 0.8
    return squared_error(model, adapter, batch | {"x": batch["x"] * kept}, None)


def train(*, model=MODEL, adapter=ADAPTER, data=DATA, objective=with_dropout, **options):
    """Three updates an epoch, of 4, 4 and 2 examples, in micro-batches of 2."""
    names = ("eval_data", "optimizer", "callbacks", "notes", "branch_from")
    own = {name: options.pop(name) for name in names if name in options}
    defaults = {"steps": 5, "batch_size": 4, "row_length": 2, "learning_rate": 0.05, "devices": 1, "progress": False}
    return jl.train(model, adapter, data, jl.TrainConfig(**defaults | options), objective=objective, **own)


def at(step, action):
    """A callback that acts once, after `step`."""
    done = []

    def callback(run):
        if run.step == step and not done:
            done.append(step)
            action(run)

    return [callback]


def stop_at(step):
    return at(step, lambda run: run.stop())


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def column(run, name="loss"):
    return [record.get(name) for record in run.history]


def logged(folder, name="step"):
    return [json.loads(line).get(name) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def assert_close(found, expected, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol), found, expected)


def text(label_counts, seed=0):
    """Examples of 14 random tokens, of which the last so many are labels."""
    rows = np.random.default_rng(seed).integers(1, 96, (len(label_counts), 14)).tolist()
    records = [
        {"input_ids": ids, "labels": [-100] * (14 - count) + ids[14 - count :]}
        for ids, count in zip(rows, label_counts, strict=True)
    ]
    return jl.load_data(records, progress=False)
