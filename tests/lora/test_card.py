"""The model card follows each export until the user edits it."""

import pytest

import jaxlora as jl
from tests import tiny

EDITS = {
    "none": lambda card: card,
    "a paragraph": lambda card: card + "\nTuned on our support tickets.\n",
    "a licence": lambda card: card.replace("tags:", "license: mit\ntags:"),
    "the title": lambda card: card.replace("# LoRA adapter", "# Parrot"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_an_unedited_card_is_rewritten(tmp_path, caplog, edit):
    adapter, path = jl.init_adapter(tiny.tiny_model()), tmp_path / "README.md"
    jl.save_adapter(adapter, tmp_path, settings={"trained_steps": 1})
    card = EDITS[edit](path.read_text())
    path.write_text(card)
    jl.save_adapter(adapter, tmp_path, settings={"trained_steps": 2})
    if edit == "none":
        assert '"trained_steps": 2' in path.read_text() and not caplog.text
    else:
        assert path.read_text() == card and "has your edits" in caplog.text
