"""LoRA fine-tuning for Hugging Face models in JAX."""

import lazy_loader

__version__ = "0.1.0"

# The names that __init__.pyi lists load on first use, so that `jaxlora --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
