"""The runs of test_sharding.py, and what its child processes do: `python -m THIS ROLE FOLDER PORT RANK`."""

import dataclasses
import json
import signal
import sys
from pathlib import Path

import optax

import jaxlora as jl
from tests.training import toy

TEXTS = [{"input_ids": [96, *range(3 + 11 * n, 12 + 13 * n)]} for n in range(6)]
LORA = jl.LoraConfig(r=2, target_modules=["v_proj", "up_proj"])
CONFIG = jl.TrainConfig(batch_size=3, learning_rate=0.01, row_length=32, progress=False)
WEIGHTS = "adapter/adapter_model.safetensors"


def on_its_devices(model, config):
    return dataclasses.replace(config, devices=1 if model.mesh is None else None)


def train(model, steps, out=None, dropout=0.0, callbacks=()):
    adapter = jl.init_adapter(model, dataclasses.replace(LORA, lora_dropout=dropout))
    config = dataclasses.replace(CONFIG, steps=steps, out=out, save_every=1 if out else None)
    return jl.train(model, adapter, jl.load_data(TEXTS), on_its_devices(model, config), callbacks=callbacks)


def gradients(model, adapter, data, objective):
    """The training and validation loss, and the gradient, which is what one step of plain descent subtracts."""
    config = on_its_devices(model, jl.TrainConfig(steps=1, row_length=64, max_grad_norm=None, progress=False))
    run = jl.train(model, adapter, data, config, objective=objective, optimizer=optax.sgd(0.1), eval_data=data)
    before, after = adapter.tensors(), run.adapter.tensors()
    return [run.history[0]["loss"], run.history[0]["eval_loss"]], {name: before[name] - after[name] for name in before}


def die(model, folder, rank):
    train(model, 4, folder / "unbroken")
    train(model, 4, folder / "out", callbacks=toy.at(3, lambda _: signal.raise_signal(signal.SIGKILL)) if rank else [])


def restart(model, folder, rank):
    adapter = train(model, 4, folder / "out").adapter
    found = {
        "answers": jl.generate(model, None, [[5, 6, 7], [96, 3, 9, 9, 2]], adapter=adapter, max_new_tokens=4),
        "loss": jl.evaluate(model, jl.load_data(TEXTS), adapter=adapter)["loss"],
        "vectors": jl.embed(model, None, TEXTS, adapter=adapter).tolist(),
    }
    (folder / f"found-{rank}.json").write_text(json.dumps(found))
    jl.save_model(jl.merge(model, adapter), folder / "merged")


if __name__ == "__main__":
    role, folder, port, rank = sys.argv[1:]
    jl.parallel.use_cpu_devices(2)
    jl.parallel.start_distributed(coordinator=f"127.0.0.1:{port}", processes=2, process_id=int(rank), timeout=20)
    globals()[role](jl.load_model(Path(folder) / "base", shard=True), Path(folder), int(rank))
