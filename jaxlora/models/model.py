"""The frozen base model."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct

from jaxlora.device_memory import advising
from jaxlora.display import Summarised
from jaxlora.errors import InputError
from jaxlora.kernels import Kernels, default_device, kernels_for
from jaxlora.kernels.quantize import Quantized
from jaxlora.kernels.weights import Compact, Mixed, host_pieces, stored_pieces
from jaxlora.lora.sites import Site
from jaxlora.models.config import ModelConfig
from jaxlora.models.fingerprint import architecture, tower_architecture
from jaxlora.models.reading import Holding, outline_site, read_site, stored_dtype
from jaxlora.models.tensors import Checkpoint
from jaxlora.parallel.sharded import Sharded
from jaxlora.storage.hub import commit_of
from jaxlora.storage.stored_names import stored_as


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from, kept for exporting it."""

    name: str  # A Hub id or an absolute path.
    folder: Path
    config_json: str
    stamps: tuple[tuple[int, int], ...] = ()  # Of the weights' files, if a tower may be read from them later.

    @property
    def commit(self) -> str | None:
        """On the Hub, if it came from there."""
        return commit_of(self.folder) if self.name != str(self.folder) else None


@stored_as(weights="weights")
@struct.dataclass(repr=False)
class Model(Summarised):
    """A pytree of weights, by Hugging Face module path: `weights["model.layers.*.mlp.up_proj"]["weight"]`.

    A `*` stands for every layer, stacked on the first axis. If the layers are of several kinds, it stands for those of
    the first kind, `*2` for those of the second, and so on. A tied head has no entry. The matrices of a layer's experts
    lie one under another. A matrix that is held in fewer bits is a `Compact`, and not an array.
    A vision tower's modules are there only after `with_tower`.
    """

    weights: dict[str, dict[str, Any]]
    config: ModelConfig = struct.field(pytree_node=False)
    origin: Origin | None = struct.field(pytree_node=False, default=None)
    remat: str = struct.field(pytree_node=False, default="matmuls")  # What the backward pass recomputes.
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    original: ClassVar["Model | None"] = None  # See `as_copy_of`.

    @property
    def name(self) -> str | None:
        return self.origin.name if self.origin else None

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights, and of the inputs to matrix products."""
        name = self.config.embedding if self.config.embedding in self.weights else self.config.tower.sites[0].name
        return self.weights[name]["weight"].dtype

    @property
    def quantization(self) -> str | None:
        """The scheme in which some or all of the layers' matrices are held."""
        return next(filter(None, (scheme for name in self.weights for scheme in self._schemes(name))), None)

    @property
    def quantized_with(self) -> str | None:
        """The `quantize` with which `load_model` gives these weights. Files that are kept as they are need none."""
        matrices = (site.name for site in self.sites if site.kind in ("linear", "experts"))
        schemes = {scheme for name in matrices for scheme in self._schemes(name)} - {"mxfp4"}
        stored = self.config.storage.quantized
        is_kept = stored is not None and stored.scheme != "nf4" and stored.scheme in schemes
        return schemes.pop() if len(schemes) == 1 and not is_kept else None

    def _schemes(self, name: str) -> list[str | None]:
        weight = self.weights[name]["weight"]
        held = weight.shards if isinstance(weight, Sharded) else weight
        parts = held.parts if isinstance(held, Mixed) else [held]
        return [part.scheme if isinstance(part, Quantized) else None for part in parts]

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The devices that the matrices are divided among, if they are."""
        weights = (module["weight"] for module in self.weights.values())
        return next((weight.mesh for weight in weights if isinstance(weight, Sharded)), None)

    @property
    def is_compact(self) -> bool:
        """Whether some of the layers' weights are held in fewer bits, and expanded for each product."""
        layers = (module for name, module in self.weights.items() if "*" in name)
        return any(isinstance(module["weight"], Compact) for module in layers)

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.config.sites

    @property
    def tower_sites(self) -> tuple[Site, ...]:
        """Those of the vision tower and its projector, whether or not they are loaded."""
        return self.config.vision.sites if self.config.vision else ()

    @property
    def has_tower(self) -> bool:
        return bool(self.tower_sites) and self.tower_sites[0].name in self.weights

    def holds(self, site: Site) -> bool:
        """Whether the part of the model that a site belongs to is there."""
        return self.has_tower if site.vision else not self.has_tower or self.config.embedding in self.weights

    def with_tower(self) -> "Model":
        """Add the vision tower, which is read from the model's files once. Training and generating call this.

        Returns:
            A model that shares this one's weights and fingerprint, and can read images.

        Example:
            >>> model = model.with_tower()
        """
        if self.has_tower:
            return self
        model = copy.copy(self)  # With its format, and its fingerprint if that is known.
        object.__setattr__(model, "weights", self.weights | self._tower_weights)
        object.__setattr__(model, "kernels", self.kernels.for_heads(self._device, self.config.tower.encoder.heads))
        return model

    @property
    def _device(self) -> Any:
        leaf = jax.tree.leaves(self.weights)[0]
        return leaf.addressable_data(0).device if isinstance(leaf, jax.Array) else default_device()

    @functools.cached_property
    def _tower_weights(self) -> dict[str, dict[str, Any]]:
        config, sites, holding = self.config, self.config.tower.sites, Holding(self.kernels, self.dtype, mesh=self.mesh)
        leaf = jax.tree.leaves(self.weights)[0]
        if isinstance(leaf, jax.core.Tracer) or self.origin is None:
            raise InputError("The vision tower is not loaded. Call the model's with_tower() outside jit.")
        if isinstance(leaf, jax.ShapeDtypeStruct):
            stored = stored_dtype(json.loads(self.origin.config_json))
            return {s.name: {part: outline_site(config, s, part, holding, stored) for part in s.parts} for s in sites}
        checkpoint = Checkpoint(self.origin.folder, config, tower=True)
        if checkpoint.stamps() != self.origin.stamps:
            raise InputError(f"The weights in {self.origin.folder} changed after loading. Load them again.")
        with (
            advising("loading the vision tower", self._device, "quantise the model"),
            jax.default_device(self._device),
            jax.ensure_compile_time_eval(),
        ):
            return {s.name: {part: read_site(checkpoint, s, part, holding) for part in s.parts} for s in sites}

    def as_copy_of(self, original: "Model") -> "Model":
        """Note that this holds the weights of `original` on another device, so that one reads and hashes the tower."""
        object.__setattr__(self, "original", original)
        return self

    def tower_only(self) -> "Model":
        """With only what `encode_images` needs. Beside a sharded base, that is this process's first copy of it."""
        whole = self.with_tower()
        weights = {site.name: whole.weights[site.name] for site in self.tower_sites}
        if self.mesh is not None:
            weights = jax.tree.map(lambda x: x.addressable_data(0) if hasattr(x, "addressable_shards") else x, weights)
        return dataclasses.replace(whole, weights=weights)

    def module(self, name: str) -> dict[str, Any]:
        config = self.config
        if name == config.head and config.labels:
            raise InputError(
                f"{self.name} is a {'classifier' if config.labels[1:] else 'reward model'}: it scores text and cannot "
                "predict tokens. Use it with score or as a reward, or train it with the objective reward or classify."
            )
        if name not in self.weights and any(site.name == name for site in self.tower_sites):
            return self._tower_weights[name]
        return self.weights[config.embedding if name == config.head and config.tie_word_embeddings else name]

    def with_modules(self, modules: Mapping[str, Mapping[str, Any]]) -> "Model":
        whole = self.with_tower() if any(site.name in modules for site in self.tower_sites) else self
        config, weights = self.config, whole.weights | {name: dict(module) for name, module in modules.items()}
        if not config.labels and (config.head in modules or config.embedding in modules):
            table, head = weights[config.embedding]["weight"], weights.pop(config.head, self.module(config.head))
            is_tied = config.tie_word_embeddings and head["weight"] is table
            weights |= {} if is_tied else {config.head: head}
            config = dataclasses.replace(config, tie_word_embeddings=is_tied, vocab_size=table.shape[0])
        return dataclasses.replace(self, weights=weights, config=config)

    def for_device(self, device: Any) -> "Model":
        """This model with the kernels for `device`, if those it has are for another platform."""
        kind = kernels_for(device)
        if self.kernels.platform in (kind.platform, Kernels.platform):
            return self
        kernels = kind.choose(device, self.config.heads, self.dtype, deterministic=self.kernels.deterministic)
        kernels = kernels.for_heads(device, self.config.tower.encoder.heads) if self.has_tower else kernels
        return dataclasses.replace(self, kernels=kernels)

    def parameter_count(self) -> int:
        """Count the model's parameters.

        Returns:
            The number of weights and biases. A head that is tied to the embedding is counted once.

        Example:
            >>> model.parameter_count()
        """
        return sum(math.prod(array.shape) for module in self.weights.values() for array in module.values())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the text model's architecture and of its every weight, whatever its name or folder."""
        names = set(self.weights) - {site.name for site in self.tower_sites}
        return self._hash(architecture(self.config, self.dtype), names)

    @functools.cached_property
    def tower_fingerprint(self) -> str:
        """The same of the vision tower and its projector."""
        return self._hash(tower_architecture(self.config.tower, self.dtype), {site.name for site in self.tower_sites})

    def _hash(self, text: str, names: set[str]) -> str:
        digest = hashlib.sha256(text.encode())
        modules = (self.weights.get(name) or self._tower_weights[name] for name in sorted(names))
        weights = [module[part] for module in modules for part in sorted(module)]
        with advising("hashing the model", default_device(), "quantise the model"):
            for piece in itertools.chain.from_iterable(stored_pieces(weight, host_pieces) for weight in weights):
                digest.update(piece.view(np.uint8).data)
        return digest.hexdigest()

    def _summary(self) -> Mapping[str, object]:
        return {
            "name": self.name,
            "family": self.config.model_type,
            "layers": self.config.num_hidden_layers,
            "width": self.config.hidden_size,
            "parameters": f"{self.parameter_count():,}",
            "dtype": self.dtype.name + (f" with {self.quantization} layers" if self.quantization else ""),
            **({"sharded over": f"{self.mesh.size} devices"} if self.mesh is not None else {}),
        }
