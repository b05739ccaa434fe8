"""LoRA fine-tuning for Hugging Face models in JAX."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `jaxlora --help` and the data tools do not wait for JAX.
_HOMES = {
    "errors": ["JaxloraError", "InputError", "StorageError", "TrainingError"],
    "lora": [
        "LoraConfig",
        "Adapter",
        "init_adapter",
        "save_adapter",
        "load_adapter",
        "merge",
        "combine_adapters",
        "with_adapter",
    ],
    "models": ["Model", "load_model", "save_model", "forward", "prefill", "decode_step"],
    "data": ["load_tokenizer", "load_data", "inspect_data", "batches"],
    "training": [
        "TrainConfig",
        "Run",
        "TrainState",
        "train",
        "evaluate",
        "init_state",
        "train_step",
        "save_state",
        "load_state",
        "sweep",
    ],
    "inference": ["generate", "stream", "score", "embed", "best_of_n"],
    "value": ["OnlineValueFunction", "LatentValueFunction"],
}
_MODULES = ["linear", "objectives", "parallel", "value"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxlora.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxlora.{module}"), name)
    raise AttributeError(f"module 'jaxlora' has no attribute {name!r}")
