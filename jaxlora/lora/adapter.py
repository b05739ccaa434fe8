"""The adapter pytree, and how a new one starts."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxlora.device_memory import ADAPTER_COPIES, bytes_of, memory_limit, spelt_size
from jaxlora.display import Summarised
from jaxlora.errors import InputError, check_number
from jaxlora.kernels import default_device
from jaxlora.kernels.weights import dense, take_layers, take_rows
from jaxlora.lora.chat_format import ChatFormat, format_of, with_format
from jaxlora.lora.config import LoraConfig, checked_config
from jaxlora.lora.expert_targets import with_experts_named
from jaxlora.lora.sites import SCORE, Base, Site, text_sites, with_tower_sites
from jaxlora.lora.targets import Target, adaptable_sites, check_every_name_matches, find_targets, listed_tokens
from jaxlora.parallel.sharded import Sharded
from jaxlora.storage.stored_names import stored_as

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"  # Despite PEFT's name, these are whole rows.
_HEAD_DEVIATION = 0.02


@stored_as(weights="weights")
@struct.dataclass(repr=False)
class Adapter(Summarised):
    """A pytree whose leaves are the trainable arrays and nothing else, in float32.

    `weights[site]` holds "A" [r, in] and "B" [out, r], with DoRA "magnitude" [out], and for a module trained whole
    "weight" and "bias". Experts have an axis of experts before those. A site inside the layers stacks them on a first
    axis. Layers of lower rank, or left out, are padded with zeros that get no gradient. Trained tokens have "rows"
    [tokens, hidden]. `tensors()` gives the arrays one by one, as PEFT names them.
    """

    weights: dict[str, dict[str, jax.Array]]
    config: LoraConfig = struct.field(pytree_node=False)
    sites: tuple[Site, ...] = struct.field(pytree_node=False)
    base_name: str | None = struct.field(pytree_node=False, default=None)

    @property
    def targets(self) -> tuple[Target, ...]:
        return find_targets(self.config, self.sites)

    @property
    def has_head(self) -> bool:
        """Whether this adapter scores sequences, in place of predicting tokens."""
        return SCORE in self.weights and self.config.task_type == "SEQ_CLS"

    @property
    def adapts_tower(self) -> bool:
        """Whether this adapter changes a vision tower or its projector."""
        return any(target.site.vision for target in self.targets)

    @property
    def head_padding(self) -> int | None:
        """The token that its head passes over at the end of a sequence, if the head began as a whole model's."""
        return self.sites[-1].padding if self.has_head else None

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of a classifier's classes, or their numbers if it records none. Other adapters have none."""
        count = self.sites[-1].shape[0] if self.has_head else 1
        names = (format_of(self) or ChatFormat()).classes
        return () if count == 1 else names if len(names) == count else tuple(map(str, range(count)))

    def tensors(self) -> dict[str, np.ndarray]:
        """Copy the trainable tensors to the host.

        Returns:
            A dict of NumPy arrays, by their names in a PEFT file.

        Example:
            >>> shapes = {name: array.shape for name, array in adapter.tensors().items()}
        """
        host = jax.device_get(self.weights)
        if any(host[each.site.name][each.part].ndim != len(each.index) for each in entries(self.config, self.sites)):
            raise InputError(
                "The adapter has an axis too many. After pmap, use jax.tree.map(lambda x: x[0], state).adapter."
            )
        return {
            entry.key: entry.to_file(np.array(host[entry.site.name][entry.part][entry.index]))
            for entry in entries(self.config, self.sites)
        }

    def parameter_count(self) -> int:
        """Count the trainable parameters.

        Returns:
            The total size of `tensors()`. The zeros that pad `weights` are not counted.

        Example:
            >>> adapter.parameter_count()
        """
        return sum(math.prod(entry.shape) for entry in entries(self.config, self.sites))

    def _summary(self) -> Mapping[str, object]:
        return {
            **({"base": self.base_name} if self.base_name else {}),
            "kind": "DoRA" if self.config.use_dora else "LoRA",
            "rank": self.config.r,
            "alpha": self.config.lora_alpha,
            "modules": " ".join(dict.fromkeys(target.site.name.rpartition(".")[2] for target in self.targets)),
            "parameters": f"{self.parameter_count():,}",
        }


class Entry(NamedTuple):
    """One tensor of a PEFT file, and its place in `Adapter.weights`."""

    key: str
    site: Site
    layer: int | None
    part: str
    shape: tuple[int, ...]  # In `Adapter.weights`. See `file_shape`.

    def to_file(self, array: np.ndarray) -> np.ndarray:
        """PEFT lays experts' A one under another, and their B side by side with the experts alternating."""
        if self.part in self.site.parts:
            return self.site.to_file(self.part, array)
        if self.site.stored:  # PEFT's factors of a convolution are convolutions too.
            kernel = self.site.stored[1:]
            ones = (1,) * len(kernel[1:])
            shapes = {"A": (-1, *kernel), "B": (*self.shape, *ones), "magnitude": (1, -1, *ones)}
            return array.reshape(shapes[self.part])
        if not self.site.experts:
            return array
        return (
            array.reshape(-1, self.shape[2])
            if self.part == "A"
            else array.transpose(1, 2, 0).reshape(self.shape[1], -1)
        )

    def from_file(self, tensor: np.ndarray) -> np.ndarray:
        if self.part in self.site.parts:
            return self.site.from_file(self.part, tensor)
        if self.site.experts and self.part == "B":
            return tensor.reshape(*self.shape[1:], -1).transpose(2, 0, 1)
        return tensor.reshape(self.shape)

    @property
    def file_shape(self) -> tuple[int, ...]:
        return self.to_file(np.broadcast_to(np.False_, self.shape)).shape

    @property
    def index(self) -> tuple[Any, ...]:  # type: ignore[override]
        corner = tuple(slice(size) for size in self.shape)
        return corner if self.layer is None else (self.layer, *corner)


def entries(config: LoraConfig, sites: tuple[Site, ...]) -> Iterator[Entry]:
    """Every tensor that an adapter with this config holds."""
    targets = find_targets(config, sites)
    adapted = [
        path for each in targets if each.site.experts for path, r in zip(each.site.paths, each.ranks, strict=True) if r
    ]
    last = {path.rpartition(".")[0]: path for path in adapted}
    for target in targets:
        site = target.site
        factor = "lora_embedding_{}" if site.kind == "embedding" else "lora_{}.weight"
        for layer, (path, rank, replaced) in enumerate(zip(site.paths, target.ranks, target.replaced, strict=True)):
            parts = (
                [(part, site.tensor_name(path, part), shape) for part, shape in site.parts.items()] if replaced else []
            )
            if rank:
                (outputs, inputs), experts = site.features, (site.experts,) if site.experts else ()
                if experts:  # PEFT wraps the experts' module once for each of its matrices, the first one innermost.
                    holder = path.rpartition(".")[0]
                    path = holder if last[holder] == path else f"{holder}.base_layer"
                parts.append(("A", f"{path}.{factor.format('A')}", (*experts, rank, inputs)))
                parts.append(("B", f"{path}.{factor.format('B')}", (*experts, outputs, rank)))
                if config.use_dora:
                    parts.append(("magnitude", f"{path}.lora_magnitude_vector", (outputs,)))
            if target.tokens:
                parts.append(("rows", f"{path}.{ROWS}", (len(target.tokens), site.shape[1])))
            for part, name, shape in parts:
                yield Entry(PREFIX + name, site, None if site.layers is None else layer, part, shape)


def from_tensors(
    tensors: Mapping[str, np.ndarray], config: LoraConfig, sites: tuple[Site, ...], base_name: str | None
) -> Adapter:
    """The adapter holding `tensors`, which must have the names and shapes that `entries` lists."""

    def filled(shape: tuple[int, ...], group: list[Entry]) -> jax.Array:
        stack = np.zeros(shape, np.float32)
        for entry in group:
            stack[entry.index] = entry.from_file(np.asarray(tensors[entry.key]))
        return jax.device_put(stack)

    return Adapter(_stacks(config, sites, filled), config, sites, base_name)


def outline_adapter(base: Base, config: LoraConfig, labels: int = 1) -> Adapter:
    """What `init_adapter` would give, with shapes in place of arrays."""
    if own := labels_of(base):
        config, labels = dataclasses.replace(config, task_type="SEQ_CLS"), labels if labels > 1 else len(own)
    sites = adaptable_sites(base, config, labels)
    config = with_experts_named(config, sites)
    check_every_name_matches(config, with_tower_sites(base, sites))
    weights = _stacks(config, sites, lambda shape, _: jax.ShapeDtypeStruct(shape, np.float32))
    return Adapter(weights, config, sites, base.name)


def _stacks(
    config: LoraConfig, sites: tuple[Site, ...], make: Callable[[tuple[int, ...], list[Entry]], Any]
) -> dict[str, dict[str, Any]]:
    """`Adapter.weights`, each made from its shape and the entries that it holds."""
    groups: dict[tuple[Site, str], list[Entry]] = {}
    for entry in entries(config, sites):
        groups.setdefault((entry.site, entry.part), []).append(entry)
    weights: dict[str, dict[str, Any]] = {}
    for (site, part), group in groups.items():
        shape = tuple(map(max, zip(*(entry.shape for entry in group), strict=True)))
        weights.setdefault(site.name, {})[part] = make(shape if site.layers is None else (site.layers, *shape), group)
    return weights


def as_base(model: Any) -> Base:
    if isinstance(model, Base):
        return model
    from jaxlora.lora.trees import TreeBase  # NNX is slow to import, and a language model has no use for it.

    return TreeBase(model)


def labels_of(base: Base) -> tuple[str, ...]:
    """The names of the outputs of a whole reward model or classifier. Other models have none."""
    return getattr(getattr(base, "config", None), "labels", ())


def check_adapter(adapter: object) -> None:
    if not isinstance(adapter, Adapter):
        raise InputError(f"Expected an adapter from init_adapter or load_adapter, not a {type(adapter).__name__}.")


def init_adapter(model: Any, config: LoraConfig | None = None, *, seed: int = 0) -> Adapter:
    """Make a new adapter for a model.

    A copy of a whole model's head passes over the same padding token as the original. As for any adapter, plain text
    then has an EOS for a reward, and none for a classifier.

    Args:
        model: A model from `load_model`, an NNX module or a pytree of parameters.
        config: The rank, the modules to adapt and so on. The default is `LoraConfig()`.
        seed: Sets the random starting values.

    Returns:
        The adapter. By default it changes nothing until it is trained. For a whole reward model or classifier, it has
        a copy of the head to train.

    Example:
        >>> adapter = jl.init_adapter(model, jl.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    """
    check_number("seed", seed, whole=True, least=0)
    config = checked_config(config)
    base = as_base(model)
    outline = outline_adapter(base, config)
    _check_trainable(outline)
    config, sites = outline.config, outline.sites
    tensors: dict[str, np.ndarray] = {}
    factors: dict[str, np.ndarray] = {}  # The latest A and B, which a magnitude follows.
    targets = {target.site: target for target in find_targets(config, sites)}
    for entry in entries(config, sites):
        if entry.part in ("A", "B") or (entry.site.kind == "score" and not labels_of(base)):
            tensors[entry.key] = _draw(entry, config, seed)
            factors[entry.part] = entry.from_file(tensors[entry.key])
        elif entry.part == "rows":
            tensors[entry.key] = table_rows(base, entry.site, targets[entry.site].tokens)
        elif entry.part == "magnitude":
            weight = base_array(base, entry.site, "weight", entry.layer)
            delta = targets[entry.site].scales[entry.layer or 0] * factors["B"] @ factors["A"]
            tensors[entry.key] = np.linalg.norm(
                (weight.T if entry.site.kind == "embedding" else weight) + delta, axis=1
            )
        else:
            tensors[entry.key] = entry.to_file(base_array(base, entry.site, entry.part, entry.layer))
    adapter = with_classes_of(base, from_tensors(tensors, config, sites, base.name))
    object.__setattr__(adapter, "drawn_from", int(seed))  # For a run to record. It is no part of the pytree.
    return adapter


def with_classes_of(base: Base, adapter: Adapter) -> Adapter:
    """`adapter` with the names of a whole classifier's classes, unless they are transformers' stand-ins for numbers."""
    names = labels_of(base)
    is_named = len(names) == len(adapter.classes) and names != tuple(f"LABEL_{n}" for n in range(len(names)))
    return with_format(adapter, ChatFormat(classes=names)) if is_named else adapter


def _check_trainable(outline: Adapter) -> None:
    """Refuse an adapter that could never be trained here, before any memory is taken for it."""
    need, limit = ADAPTER_COPIES * bytes_of(jax.tree.leaves(outline)), memory_limit(default_device())
    if need > limit:
        raise InputError(
            f"With r={outline.config.r}, the adapter has {outline.parameter_count():,} parameters. Training it needs "
            f"{spelt_size(need)}, but the device has {spelt_size(limit)}. Lower the rank, which is usually 8 to 64."
        )


def add_head(model: Any, adapter: Adapter, *, seed: int = 0, labels: int = 1) -> Adapter:
    """`adapter` with a new head of so many outputs, which makes it a reward adapter or a classifier."""
    if any(target.site.kind == "head" and target.is_adapted for target in adapter.targets):
        raise InputError("This adapter trains lm_head, which a reward model does not have. Use one that leaves it out.")
    config = dataclasses.replace(adapter.config, task_type="SEQ_CLS")
    if config.trainable_token_indices:
        inputs, _ = listed_tokens(config, adapter.sites[0], adapter.sites[-1])
        config = dataclasses.replace(config, trainable_token_indices=inputs or None)
    sites = adaptable_sites(as_base(model), config, labels, adapter.sites[0].shape[0])
    sites = sites if adapter.adapts_tower else text_sites(sites)
    head = {entry.key: _draw(entry, config, seed) for entry in entries(config, sites) if entry.site.kind == "score"}
    return from_tensors(adapter.tensors() | head, config, sites, adapter.base_name)


def base_array(base: Base, site: Site, part: str, layer: int | None) -> np.ndarray:
    """One layer's weight or bias, on the host in float32."""
    array = base.module(site.name)[part]
    if layer is not None:
        array = take_layers(array, layer)
    return np.asarray(dense(array, jnp.float32))


def table_rows(base: Base, site: Site, ids: Sequence[int]) -> np.ndarray:
    """Rows of the embedding or the head, on the host in float32. A new id gets the mean of the first few thousand."""
    table = base.module(site.name)["weight"]

    def rows(numbers: np.ndarray) -> np.ndarray:
        return np.asarray(_take_rows(table, numbers), np.float32)

    found, is_new = rows(np.array(ids, np.int32)), np.array(ids)[:, None] >= table.shape[0]
    return np.where(is_new, rows(np.arange(min(table.shape[0], 4096))).mean(0), found) if is_new.any() else found


@jax.jit
def _take_rows(table: Any, ids: jax.Array) -> jax.Array:
    return table.take_rows(ids) if isinstance(table, Sharded) else take_rows(table, ids)


def vocabulary_of(base: Base, adapter: object) -> int:
    """How many tokens there are with `adapter`, which may have grown the base's vocabulary."""
    changes = isinstance(adapter, Adapter) and any(target.site == adapter.sites[0] for target in adapter.targets)
    return (adapter if changes else base).sites[0].shape[0]  # type: ignore[attr-defined]


def _draw(entry: Entry, config: LoraConfig, seed: int) -> np.ndarray:
    """A starting value. It depends on the tensor's own name, not on which others the adapter holds."""
    random = np.random.default_rng([seed, zlib.crc32(entry.key.encode())])
    is_embedding, shape = entry.site.kind == "embedding", entry.file_shape
    if entry.site.kind == "score":
        values = random.normal(0, _HEAD_DEVIATION, shape)
    elif config.init_lora_weights and entry.part == ("A" if is_embedding else "B"):
        values = np.zeros(shape)
    elif is_embedding:
        values = random.normal(0, 1, shape)
    elif config.init_lora_weights == "gaussian":
        values = random.normal(0, 1 / entry.shape[-2 if entry.part == "A" else 0], shape)
    else:
        values = random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:]))
    return values.astype(np.float32)
