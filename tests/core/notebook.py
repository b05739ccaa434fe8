"""The objectives and loops of notebooks/own_losses.ipynb, so that the tests check what users read."""

import json
import types
from pathlib import Path

_CELLS = json.loads((Path(__file__).parents[2] / "notebooks" / "own_losses.ipynb").read_text())["cells"]
SOURCES = {tag: "".join(cell["source"]) for cell in _CELLS for tag in cell["metadata"].get("tags", ())}

_names = {}
exec(SOURCES["setup"].partition("SMALL =")[0], _names)
for _tag in ("focal", "dpo", "grpo"):
    exec(SOURCES[_tag], _names)
own = types.SimpleNamespace(**_names)
