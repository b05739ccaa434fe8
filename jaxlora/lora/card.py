"""The model card of an exported adapter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlora import files
from jaxlora.lora.adapter import Adapter

_MARK = "<!-- Written by jaxlora at each export. Remove this line to keep your own edits. -->"


def write_card(adapter: Adapter, folder: Path, settings: Mapping[str, Any]) -> None:
    """Write README.md, unless the folder has one of the user's own."""
    path = folder / "README.md"
    if path.exists() and _MARK.encode() not in path.read_bytes():
        return
    lines = ["---", "library_name: peft", "tags: [lora, jaxlora]"]
    # The Hub refuses a card whose base_model is a local path.
    if adapter.base_name and not Path(adapter.base_name).is_absolute():
        lines.append(f"base_model: {json.dumps(adapter.base_name)}")
    lines += ["---", _MARK, "", "# Reward adapter" if adapter.has_head else "# LoRA adapter", ""]
    lines += [f"{adapter.parameter_count():,} trained parameters, in PEFT's format. To load them with jaxlora:", ""]
    model = f"jaxlora.load_model({json.dumps(adapter.base_name)})" if adapter.base_name else "model"
    lines += [f'    adapter = jaxlora.load_adapter("path/to/this/folder", {model})']
    for title, values in (("Adapter", adapter.config.to_dict()), ("Training", settings)):
        if values:
            # An indented block shows any text as it is.
            block = json.dumps(values, indent=2, default=str).splitlines()
            lines += ["", f"## {title}", "", *(f"    {line}" for line in block)]
    files.write_text(path, "\n".join(lines) + "\n")
