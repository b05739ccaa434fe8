"""Reading one checkpoint, which has a part from each process that saved it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlora.errors import MissingFileError
from jaxlora.storage import files, store
from jaxlora.storage.files import PathLike

# Version 2 adds max_shapes and kernels to the plan. Version 1 reads as a plan in which both are None.
# Version 3 adds the probes of a user's own code in place of hashes of its bytecode and, in float16, the loss scale.
FORMAT: dict[str, Any] = {"kind": "checkpoint", "version": 3}


class IncompleteError(MissingFileError):
    """One process's part of a checkpoint is absent, as it is when a job is killed in the middle of a save."""


def read(folder: PathLike) -> tuple[store.Arrays, dict[str, Any]]:
    """The arrays and metadata of one checkpoint, with the parts that other processes wrote."""
    arrays, metadata = store.load(folder, **FORMAT)
    for index in range(1, metadata.get("parts", 1)):
        part = part_path(Path(folder).expanduser().resolve(), index)
        check_part(part)
        more, its = store.load(part, **FORMAT)
        if (its["parts"], its["step"]) != (metadata["parts"], metadata["step"]):
            raise store.damaged(folder, f"{part.name} belongs to another save")
        arrays |= more
    return arrays, metadata


def section(arrays: Mapping[str, Any], name: str, template: Any) -> Any:
    """The tree that was stored under `name`."""
    return store.restore({name: template}, {k: v for k, v in arrays.items() if k.partition("/")[0] == name})[name]


def check_part(folder: Path) -> None:
    with files.reading(folder):
        if not files.is_present(folder):
            raise IncompleteError(f"The checkpoint {folder.with_suffix('')} is incomplete ({folder.name} is missing).")
    store.check_present(folder)


def part_path(folder: Path, index: int) -> Path:
    return folder.with_name(f"{folder.name}.part-{index}") if index else folder
