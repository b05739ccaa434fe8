"""Base models: one decoder for every family, its key-value cache, and Hugging Face's files."""

from jaxlora.models.cache import Cache, decode_step, prefill
from jaxlora.models.decoder import forward
from jaxlora.models.loading import load_model
from jaxlora.models.model import Model
from jaxlora.models.saving import save_model

__all__ = ["Cache", "Model", "decode_step", "forward", "load_model", "prefill", "save_model"]
