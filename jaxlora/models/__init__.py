"""Base models: one decoder for every family, and Hugging Face's files."""

from jaxlora.models.decoder import forward
from jaxlora.models.hf_files import load_model, save_model
from jaxlora.models.model import Model

__all__ = ["Model", "forward", "load_model", "save_model"]
