"""The frozen base model."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from jaxlora.models.fingerprint import architecture
from jaxlora.parallel.sharded import Sharded
from jaxlora.storage.hub import commit_of
from jaxlora.storage.stored_names import stored_as


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from, kept for exporting it."""

    name: str  # A Hub id or an absolute path.
    folder: Path
    config_json: str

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
    """

    weights: dict[str, dict[str, Any]]
    config: ModelConfig = struct.field(pytree_node=False)
    origin: Origin | None = struct.field(pytree_node=False, default=None)
    remat: str = struct.field(pytree_node=False, default="matmuls")  # What the backward pass recomputes.
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())

    @property
    def name(self) -> str | None:
        return self.origin.name if self.origin else None

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights, and of the inputs to matrix products."""
        return self.weights[self.config.embedding]["weight"].dtype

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

    def module(self, name: str) -> dict[str, Any]:
        config = self.config
        if name == config.head and config.labels:
            raise InputError(
                f"{self.name} is a {'classifier' if config.labels[1:] else 'reward model'}: it scores text and cannot "
                "predict tokens. Use it with score or as a reward, or train it with the objective reward or classify."
            )
        return self.weights[config.embedding if name == config.head and config.tie_word_embeddings else name]

    def with_modules(self, modules: Mapping[str, Mapping[str, Any]]) -> "Model":
        config, weights = self.config, self.weights | {name: dict(module) for name, module in modules.items()}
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
        """A hash of the architecture and of every weight, whatever the model's name or folder."""
        digest = hashlib.sha256(architecture(self.config, self.dtype).encode())
        weights = [module[part] for _, module in sorted(self.weights.items()) for part in sorted(module)]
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
