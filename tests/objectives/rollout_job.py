"""The GRPO runs of the tests, and what their child processes do: `python -m THIS ROLE FOLDER PORT RANK`."""

import signal
import sys
from pathlib import Path

import jaxlora as jl
from tests.training import toy

PROMPTS = [{"prompt": "ab" * (1 + n % 3) + str(n), "parity": n % 2} for n in range(7)]
LORA = jl.LoraConfig(r=2, target_modules=["v_proj", "up_proj"])
WEIGHTS = "adapter/adapter_model.safetensors"
SEVERAL = {"iterations": 2, "beta": 0.1}


def low_tokens(completion_ids):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def train(model, tokenizer, reward=low_tokens, records=PROMPTS, grpo=None, lora=LORA, **options):
    objective = jl.objectives.GRPO(reward=reward, **{"generations": 4, "max_new_tokens": 6} | (grpo or {}))
    data, adapter = jl.load_data(records, tokenizer, objective="grpo"), jl.init_adapter(model, lora)
    settings = {"batch_size": 3, "row_length": 64} | options
    return toy.train(model=model, adapter=adapter, data=data, objective=objective, **settings)


if __name__ == "__main__":
    role, folder, port, rank = sys.argv[1:]
    jl.parallel.start_distributed(coordinator=f"127.0.0.1:{port}", processes=2, process_id=int(rank), timeout=20)
    base, dies = Path(folder) / "base", role == "die" and rank == "1"
    callbacks = toy.at(4, lambda _: signal.raise_signal(signal.SIGKILL)) if dies else []
    options = {"out": Path(folder) / "out", "save_every": 1, "reproducible": True, "callbacks": callbacks}
    train(jl.load_model(base), jl.load_tokenizer(base), grpo=SEVERAL, **options)
