"""Finding a model's tensors in its safetensors files, and reading them in the shape of its sites."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlora.errors import InputError
from jaxlora.kernels.quantize import MXFP4_BLOCK, Mxfp4, Quantized
from jaxlora.lora.sites import Site
from jaxlora.models import fp8, quantized_tensors
from jaxlora.models.config import ModelConfig
from jaxlora.models.quantization import Quantization
from jaxlora.storage import files

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_READABLE = ("F32", "BF16", "F16")
_SHOWN_PROBLEMS = 40
_OF_TEXT = r"(language|text)_model\.|^lm_head\.|^model\.layers\."
_UNUSED_IN_TOWERS = r".*(inv_freq|position_ids)|.*\.head\..*"  # The last is SigLIP's own pooling.


class Home(NamedTuple):
    """Where a tensor is, and as what."""

    path: Path
    key: str
    dtype: str = ""  # It is empty while only the index is known.
    shape: tuple[int, ...] = ()

    def read(self, rows: slice | None = None) -> np.ndarray:
        if self.dtype.startswith("F8_"):
            return files.map_bytes(self.path, self.key)[rows or ...]
        with files.open_tensors(self.path) as reader:
            return reader.get_tensor(self.key) if rows is None else reader.get_slice(self.key)[rows]


class Piece(NamedTuple):
    """Some rows of one layer's array: all of them, or one expert's."""

    form: str  # A scheme of quantisation, or the type of a plain tensor.
    homes: dict[str, Home]  # By their roles.
    shape: tuple[int, ...]  # As it is read.
    transposed: bool = False
    stored: Quantization | None = None  # For a matrix of `quantized_tensors`.

    def read(self, start: int, stop: int) -> np.ndarray | Quantized:
        if self.stored:
            tensors = {role: home.read() for role, home in self.homes.items()}
            whole = quantized_tensors.read_matrix(tensors, self.stored, self.homes[""].key, transposed=self.transposed)
            if whole.shape != self.shape:
                raise InputError(
                    f"{self.homes[''].key} has shape {list(whole.shape)}, but the config needs {list(self.shape)}."
                )
            return jax.tree.map(lambda array: array[start:stop].copy(), whole)
        if self.form == "mxfp4":
            codes, scales = (self._rows(self.homes[suffix], start, stop) for suffix in ("_blocks", "_scales"))
            return Mxfp4(codes, scales, np.dtype(np.float32))
        return self._rows(self.homes[""], start, stop).reshape(-1, *self.shape[1:])

    def _rows(self, home: Home, start: int, stop: int) -> np.ndarray:
        """Only the rows asked for are read or, of a tensor with an axis of experts, only the experts that have them."""
        if not home.shape:
            return home.read()
        if self.transposed and len(home.shape) == 2:
            return home.read().T[start:stop]
        each = self.shape[0] // home.shape[0]
        first, last = start // each, -(-stop // each)
        found = home.read(None if last - first == home.shape[0] else slice(first, last))
        found = (found.mT if self.transposed else found).reshape((last - first) * each, -1)
        return found[start - first * each : stop - first * each]


class Checkpoint:
    """The tensors of a model's files. All that do not fit the config are named in one error.

    With `from_index`, only their names are checked, and the shards need not be there yet. With `tower`, it is those
    of the vision tower that are found, and not the text model's.
    """

    def __init__(self, folder: Path, config: ModelConfig, *, from_index: bool = False, tower: bool = False) -> None:
        self._folder, self._config, self._is_of_tower = folder, config, tower
        if from_index:
            self._unread = {key: Home(folder / name, key) for key, name in read_index(folder).items()}
        else:
            self._unread = {home.key: home for path in _weight_files(folder) for home in _homes(path)}
        if config.storage.quantized and config.storage.quantized.scheme == "fp8":
            self._unread = {key: x for key, x in self._unread.items() if not re.fullmatch(fp8.OF_ACTIVATIONS, key)}
        if tower:
            roots = tuple(root for own in config.tower.roots for root in (own, own.removeprefix("model.")))
            self._unread = {key: home for key, home in self._unread.items() if key.startswith(roots)}
        self._problems: list[str] = []
        self.pieces: dict[tuple[str, str], list[Piece]] = {}  # By module path and part.
        missing = []
        for site in config.tower.sites if tower else config.sites:
            for path in site.paths:
                for part in site.parts:
                    if found := self._find(site, path, part):
                        self.pieces[path, part] = found
                    else:
                        missing.append((path, part, site.tensor_name(path, part)))
        embedding, head = (config.embedding, "weight"), (config.head, "weight")
        if config.tie_word_embeddings and (found := self.pieces.get(embedding) or self.pieces.get(head) or []):
            self.pieces = {embedding: found, head: found} | self.pieces
        self._problems += [f"{name}: missing" for path, part, name in missing if (path, part) not in self.pieces]
        self._check_constants()
        self.towers = {key: home for key, home in self._unread.items() if self._is_towers(key)}
        unused = _UNUSED_IN_TOWERS if tower else config.storage.unused
        others = (key for key in self._unread if (tower or key not in self.towers) and not re.fullmatch(unused, key))
        self._problems += [f"{key}: not part of this architecture" for key in others]
        if self._problems:
            shown = self._problems[:_SHOWN_PROBLEMS]
            shown += [f"and {more:,} more"] if (more := len(self._problems) - len(shown)) else []
            raise InputError(f"The weights in {folder} do not fit its config.json:\n  " + "\n  ".join(shown))

    def stamps(self) -> tuple[tuple[int, int], ...]:
        """The size and the time of change of each file."""
        return tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, _weight_files(self._folder)))

    def has_own_head(self) -> bool:
        """Whether the files have a head that differs from the embedding."""
        (embedding,), (head,) = (self.pieces[name, "weight"] for name in (self._config.embedding, self._config.head))
        return head != embedding and not np.array_equal(embedding.homes[""].read(), head.homes[""].read())

    def _check_constants(self) -> None:
        for name, expected in self._config.constants.items():
            for key in self._spellings(name):
                home = self._unread.pop(key, None)
                if home and home.dtype and (found := home.read().tolist()) != list(expected):
                    self._problems.append(f"{key}: {found}, but the config gives {list(expected)}")

    def _is_towers(self, key: str) -> bool:
        return self._config.storage.has_towers and not re.search(_OF_TEXT, key)

    def _spellings(self, name: str) -> list[str]:
        """The last is for a model saved without its head."""
        if self._is_of_tower:
            names = [name, *(name.replace(*alias, 1) for alias in self._config.tower.aliases)]
            return [*names, *(each.removeprefix("model.") for each in names)]
        aliases = (name.replace(*alias, 1) for alias in self._config.storage.aliases)
        return [name, file_name(self._config, name), *aliases, name.removeprefix(self._config.names.root)]

    def _find(self, site: Site, path: str, part: str) -> list[Piece]:
        whole = self._take(site.tensor_name(path, part), site.parts[part], site.file_shape(part), site, part)
        if whole or part != "weight" or not site.pieces:
            return [whole] if whole else []
        names = piece_shapes(site, path)
        found = [self._take(name, shape, shape, site, part) for name, shape in names.items()]
        if any(found):
            self._problems += [f"{name}: missing" for name, piece in zip(names, found, strict=True) if not piece]
        return [piece for piece in found if piece]

    def _take(self, name: str, shape: tuple[int, ...], stored: tuple[int, ...], site: Site, part: str) -> Piece | None:
        storage = self._config.storage
        for key in self._spellings(name):
            if part == "weight" and (piece := self._take_quantized(key, shape, site.transposed)):
                return piece
            if (
                storage.quantized
                and storage.quantized.scheme == "mxfp4"
                and key + "_blocks" in self._unread
                and site.experts
            ):
                scales = (site.experts, shape[0] // site.experts, shape[1] // MXFP4_BLOCK)
                shapes = {"_blocks": (*scales, MXFP4_BLOCK // 2), "_scales": scales}
                return Piece("mxfp4", self._homes(key, shapes, ("U8",)), shape)
            if key in self._unread:
                homes = self._homes(key, {"": stored}, _READABLE)
                return Piece(homes[""].dtype, homes, shape, site.transposed and part == "weight")
        return None

    def _take_quantized(self, key: str, shape: tuple[int, ...], transposed: bool) -> Piece | None:
        stored = self._config.storage.quantized
        if not (stored and (names := quantized_tensors.names_of(key, self._unread, stored))):
            return None
        homes = {role: self._unread.pop(name) for role, name in names.items() if name in self._unread}
        self._problems += [f"{name}: missing" for role, name in names.items() if role not in homes]
        for role, types in quantized_tensors.TYPES[stored.scheme].items():
            if role in homes and homes[role].dtype not in ("", *types):
                self._problems.append(f"{names[role]}: type {homes[role].dtype}; only {', '.join(types)} can be read")
        return Piece(stored.scheme, homes, shape, transposed, stored)

    def _homes(self, key: str, shapes: dict[str, Any], types: tuple[str, ...]) -> dict[str, Home]:
        """Take the tensors whose names are `key` and a suffix, and check their types and shapes."""
        homes = {suffix: self._unread.pop(key + suffix) for suffix in shapes if key + suffix in self._unread}
        self._problems += [f"{key}{suffix}: missing" for suffix in shapes if suffix not in homes]
        for suffix, home in ((suffix, home) for suffix, home in homes.items() if home.dtype):
            if home.dtype not in types:
                self._problems.append(f"{home.key}: type {home.dtype}; only {', '.join(types)} can be read")
            elif home.shape != shapes[suffix]:
                self._problems.append(
                    f"{home.key}: shape {list(home.shape)}, but the config needs {list(shapes[suffix])}"
                )
        return homes


def read_rows(pieces: list[Piece], rows: slice) -> Iterator[np.ndarray | Quantized]:
    """The `rows` of the array that `pieces` make up, a piece at a time. Rows past the last are left out."""
    each = pieces[0].shape[0]
    for number, piece in enumerate(pieces):
        start, stop = max(rows.start - number * each, 0), min(rows.stop - number * each, piece.shape[0])
        if start < stop:
            yield piece.read(start, stop)


def piece_shapes(site: Site, path: str) -> dict[str, tuple[int, ...]]:
    """The tensors of single experts, or the shards of a table, that make up one layer's matrix, in order.

    All but the last have the same number of rows.
    """
    holders = [f"{path.rpartition('.')[0]}.{expert}" for expert in range(site.experts)] if site.experts else [path]
    names = [f"{holder}.{piece}.weight" for holder in holders for piece in site.pieces]
    if not names:
        return {}
    rows, each = site.shape[0], -(-site.shape[0] // len(names))
    return {name: (min(each, rows - at), site.shape[1]) for name, at in zip(names, range(0, rows, each), strict=False)}


def file_name(config: ModelConfig, name: str) -> str:
    """A tensor's name as the family's published files spell it."""
    for own, published in config.storage.renames:
        name = name.replace(own, published, 1)
    return name


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise InputError(
            f"{folder} has neither {SINGLE} nor {INDEX}. Weights saved as pytorch_model.bin are a pickle, which "
            "jaxlora does not open: if you trust them, load them with transformers and call save_pretrained."
        )
    return [folder / name for name in sorted(set(read_index(folder).values()))]


def read_index(folder: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    shards = files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise InputError(f"{folder / INDEX} needs a weight_map from tensor names to files in the same folder.")
    return shards


def _homes(path: Path) -> list[Home]:
    with files.open_tensors(path) as reader:
        headers = {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118
        return [Home(path, key, header.get_dtype(), tuple(header.get_shape())) for key, header in headers.items()]
