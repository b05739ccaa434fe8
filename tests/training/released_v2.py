"""The runs in tests/stored/runs-v2, which version 2 stopped after three of their four steps.

`python -m tests.training.released_v2 NAME` makes one in the current folder with the jaxlora that is installed.
Beside it goes NAME.json, with the losses and the adapter of an unbroken run.
"""

import json
import sys
from pathlib import Path

import optax

import jaxlora as jl
from jaxlora.storage import store
from tests.inference.talker import talker
from tests.training import toy

RECORDS = {
    "grpo": [{"prompt": "ab" * (1 + n % 3) + str(n), "limit": 100 + 10 * n} for n in range(6)],
    "kto": [{"prompt": f"{n}?", "completion": " yes" if n % 2 else " nah", "label": n % 2 == 1} for n in range(8)],
    "classify": [{"text": f"{n}{'abc'[n % 3] * 3}", "label": ["low", "mid", "high"][n % 3]} for n in range(12)],
}
NAMES = [*RECORDS, "own-objective"]


def below_limit(completion_ids, limit):
    return [sum(token < most for token in ids) / len(ids) for ids, most in zip(completion_ids, limit, strict=True)]


def train(name, **options):
    options = {"steps": 4} | options
    if name == "own-objective":
        own = {"objective": toy.squared_error, "optimizer": optax.sgd(0.05, momentum=0.9), "learning_rate": 2e-4}
        return toy.train(eval_data=toy.HELD_OUT, best_metric="loss", eval_every=2, **own | options)
    model, objective = talker().model, name
    if name == "grpo":  # Step 3 is the first of two updates on a batch.
        objective = jl.objectives.GRPO(reward=below_limit, generations=4, max_new_tokens=6, iterations=2, beta=0.1)
        options["batch_size"] = 3
    adapter = jl.init_adapter(model, jl.LoraConfig(r=2, target_modules=["v_proj"]))
    data = jl.load_data(RECORDS[name], talker().tokenizer, objective=name)
    options |= {"row_length": 64, "learning_rate": 0.01}
    return toy.train(model=model, adapter=adapter, data=data, objective=objective, **options)


def outcome(run):
    tensors = run.adapter.tensors() if isinstance(run.adapter, jl.Adapter) else store.flatten(run.adapter)
    return {"losses": toy.column(run), "adapter": {name: x.ravel().tolist() for name, x in tensors.items()}}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        train(name, out=name, callbacks=toy.stop_at(3))
        Path(f"{name}.json").write_text(json.dumps(outcome(train(name))) + "\n")
