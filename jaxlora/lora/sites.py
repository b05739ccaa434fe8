"""The modules of a base model that an adapter can target."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

SCORE = "score"
TEXT_MODEL = "model.language_model."  # Where a multimodal model has its text model,
IDEFICS_TEXT_MODEL = "model.text_model."  # and where Idefics3 has it.

Kind = Literal[
    "linear", "head", "embedding", "norm", "convolution", "score", "router", "experts", "parameter", "matrix", "array",
    "buffer",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Site:
    """A module, or with `*` in its name the same module of several layers, its arrays stacked along a first axis.

    PEFT adapts a "router" and "experts" through `target_parameters`. These two and a "parameter" are not linear modules
    to transformers. all-linear also leaves out a "matrix", which is in a user's own model or is a tower's convolution
    over patches. Only a user's own model has an "array". A "buffer" is never trained.
    """

    name: str
    kind: Kind
    # One layer's weight: [out, in], [vocabulary, hidden], [width], [width, 1, taps] or [experts x out, in].
    shape: tuple[int, ...]
    indices: tuple[int, ...] | None = None  # The numbers of the layers in the stack.
    bias: bool = False
    # The row of an embedding that gets no gradient, or the token that a whole reward model's head passes over.
    padding: int | None = None
    experts: int | None = None
    transposed: bool = False  # Whether transformers holds its matrices as [in, out].
    pieces: tuple[str, ...] = ()  # The linear modules of one expert, or a table's shards, that transformers fuses.
    tied: bool = False  # Whether this head is the embedding.
    named_in_peft: bool = True  # Whether PEFT takes the `pieces` of experts as target modules.
    stays_float32: bool = False  # Whether files hold it so, whatever the type of the rest.
    vision: Literal["tower", "projector"] | None = None  # The part that it is in, unless that is the text model.
    stored: tuple[int, ...] | None = None  # The shape of its weight in transformers, if that differs only in its axes.

    @property
    def layers(self) -> int | None:
        """The length of the stack."""
        return None if self.indices is None else len(self.indices)

    @property
    def paths(self) -> list[str]:
        """Hugging Face module paths, one a layer."""
        if self.indices is None:
            return [self.name]
        return [re.sub(r"\*\d*", str(layer), self.name, count=1) for layer in self.indices]

    @property
    def old_names(self) -> tuple[str, ...]:
        """The names in `target_modules` that PEFT takes to mean these experts."""
        return self.pieces if self.experts and self.named_in_peft else ()

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def features(self) -> tuple[int, ...]:
        """(out, in), of one expert if it has several. An embedding counts as a linear map from one-hot tokens."""
        if self.experts:
            return self.shape[0] // self.experts, self.shape[1]
        return self.shape[::-1] if self.kind == "embedding" else self.shape

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of one layer's arrays."""
        return {"weight": self.shape, "bias": self.shape[:1]} if self.bias else {"weight": self.shape}

    def tensor_name(self, path: str, part: str) -> str:
        """What transformers calls one layer's array."""
        if self.kind in ("experts", "parameter", "buffer"):
            return path if part == "weight" else f"{path}_{part}"
        return f"{path}.{part}"

    def to_file(self, part: str, array: np.ndarray) -> np.ndarray:
        """One layer's array in the shape that transformers holds it in."""
        if self.stored is not None and part == "weight":
            return array.reshape(self.stored)
        array = array.reshape(self.experts, -1, *array.shape[1:]) if self.experts else array
        return array.mT if self.transposed and part == "weight" else array

    def from_file(self, part: str, array: np.ndarray) -> np.ndarray:
        return (array.mT if self.transposed and part == "weight" else array).reshape(self.parts[part])

    def file_shape(self, part: str) -> tuple[int, ...]:
        return self.to_file(part, np.broadcast_to(np.False_, self.parts[part])).shape


@runtime_checkable
class Base(Protocol):
    """What an adapter needs from the model it adapts."""

    @property
    def name(self) -> str | None: ...

    @property
    def sites(self) -> tuple[Site, ...]: ...

    def module(self, name: str) -> dict[str, Any]:
        """A site's "weight", which may be quantised, and its "bias" if it has one."""

    def with_modules(self, modules: Mapping[str, Mapping[str, Any]]) -> Any:
        """A copy of the model with these sites' arrays replaced."""


def tower_sites(base: Base) -> tuple[Site, ...]:
    """Those of a base's vision tower and projector, which are not among its `sites`."""
    return getattr(base, "tower_sites", ())


def with_tower_sites(base: Base, sites: tuple[Site, ...]) -> tuple[Site, ...]:
    """`sites` with the tower's, which come just before the head."""
    return (*(site for site in sites[:-1] if not site.vision), *tower_sites(base), *sites[-1:])


def text_sites(sites: tuple[Site, ...]) -> tuple[Site, ...]:
    return tuple(site for site in sites if not site.vision)


def has_tables(sites: Sequence[Site]) -> bool:
    """Whether these are a language model's sites, which start with its embedding and end with its head."""
    return bool(sites) and sites[-1].kind in ("head", "score")
