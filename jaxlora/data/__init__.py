"""Reading, tokenising and packing training data."""

from jaxlora.data.dataset import Dataset
from jaxlora.data.inspection import Inspection, inspect_data
from jaxlora.data.load import load_data, load_inputs
from jaxlora.data.mixture import mix_data
from jaxlora.data.pack.loader import Loader, batches, prefetch
from jaxlora.data.pack.update import Update
from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.data.text.tokenizer_loading import load_tokenizer

__all__ = [
    "Dataset",
    "Inspection",
    "Loader",
    "Tokenizer",
    "Update",
    "batches",
    "inspect_data",
    "load_data",
    "load_inputs",
    "load_tokenizer",
    "mix_data",
    "prefetch",
]
