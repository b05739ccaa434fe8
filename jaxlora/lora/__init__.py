"""Adapters: their config, pytree, arithmetic and files."""

from jaxlora.lora.adapter import Adapter, init_adapter
from jaxlora.lora.apply import merge
from jaxlora.lora.attach import with_adapter
from jaxlora.lora.combine import combine_adapters
from jaxlora.lora.config import LoraConfig
from jaxlora.lora.folders import load_adapter, save_adapter

__all__ = [
    "Adapter",
    "LoraConfig",
    "combine_adapters",
    "init_adapter",
    "load_adapter",
    "merge",
    "save_adapter",
    "with_adapter",
]
