"""Real models for the tests marked `hub`."""

from pathlib import Path

from huggingface_hub import hf_hub_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def served_commit(name):
    """The commit whose files transformers gets. A mirror of the Hub may list a later one than it holds."""
    return Path(hf_hub_download(name, "config.json")).parent.name
