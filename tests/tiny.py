"""Tiny random models and adapters, made without torch."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

import jaxlora as jl
from jaxlora.lora.adapter import from_tensors
from jaxlora.models.random_model import write_random_model

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def write_model(folder, seed=0, **config):
    write_random_model(Path(folder), CONFIG | config, seed=seed)
    return Path(folder)


@functools.cache
def tiny_model(**config):
    folder = tempfile.mkdtemp(prefix="jaxlora-tiny-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return jl.load_model(write_model(folder, **config))


def trained_adapter(model, seed=0, **config):
    """An adapter with every tensor moved off its starting value, so that it changes the model's output."""
    start = jl.init_adapter(model, jl.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config), seed=seed)
    random = np.random.default_rng(seed)
    moved = {name: tensor + random.normal(0, 0.05, tensor.shape) for name, tensor in start.tensors().items()}
    return from_tensors(moved, start.config, start.sites, start.base_name)
