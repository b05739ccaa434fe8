"""Random models in the Hugging Face layout, for trying things without a download."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxlora.models.families import read_config
from jaxlora.storage import files


def write_random_model(folder: Path, values: dict[str, Any], *, seed: int = 0) -> None:
    """Write `values` as config.json, and float32 weights with non-trivial norms and biases."""
    config = read_config(values, "config")
    random = np.random.default_rng(seed)
    tensors = {}
    for site in config.stored_sites:
        for path in site.paths:
            for part, shape in site.parts.items():
                mean = 1 - config.norm.offset if site.kind == "norm" and part == "weight" else 0
                deviation = shape[-1] ** -0.5 if len(shape) == 2 else 0.1
                tensor = random.normal(mean, deviation, shape).astype(np.float32)
                tensors[site.tensor_name(path, part)] = site.to_file(part, tensor)
    files.write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    files.write_json(folder / "config.json", values)
