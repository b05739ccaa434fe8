"""Bringing one site's arrays from a checkpoint to the devices, or giving only their shapes."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxlora.errors import InputError
from jaxlora.kernels import Kernels
from jaxlora.kernels import quantize as quantizing
from jaxlora.kernels.weights import Mixed
from jaxlora.lora.sites import Site
from jaxlora.models.config import ModelConfig
from jaxlora.models.quantization import NAMES
from jaxlora.models.quantized_tensors import SCALES
from jaxlora.models.tensors import Checkpoint, Piece, file_name, read_rows
from jaxlora.parallel import sharded


class Holding(NamedTuple):
    """How and where weights are held."""

    kernels: Kernels
    dtype: np.dtype
    quantize: str | None = None
    mesh: Mesh | None = None  # A tower's weights are whole on each of its devices.


def stored_dtype(values: Mapping[str, Any]) -> Any:
    """The type that config.json's values give the files, as far as it decides how weights are held."""
    named = [each.get(key) for each in (values, values.get("text_config") or {}) for key in ("dtype", "torch_dtype")]
    return jnp.bfloat16 if next(filter(None, named), None) == "bfloat16" else np.float32


def outline_site(config: ModelConfig, site: Site, part: str, holding: Holding, stored: DTypeLike) -> Any:
    """The shapes and types that `read_site` would give."""
    (kernels, dtype, quantize, mesh), already = holding, config.storage.quantized
    schemes = [_expected_scheme(config, site, path, part, quantize) for path in site.paths]

    def stack(layers: list[int]) -> Any:
        shape = site.parts[part] if site.layers is None else (len(layers), *site.parts[part])
        if not (scheme := schemes[layers[0]]):
            sample = _held(np.zeros((1,) * len(site.parts[part]), stored), site, kernels, dtype)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x.dtype), sample)
        if already and already.scheme == scheme and scheme in ("int8", "fp8"):
            return quantizing.quantized_outline(shape, scheme, dtype, already.block[1] or shape[-1])
        return quantizing.quantized_outline(shape, scheme, dtype)

    whole = _by_form(schemes, stack)
    if mesh is None:
        return whole
    if len(site.parts[part]) == 2 and not site.vision:
        return sharded.outline_sharded(whole, mesh)
    return jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, jax.P())), whole)


def _can_quantize(site: Site, part: str) -> bool:
    return part == "weight" and site.kind in ("linear", "experts") and not site.vision


def _expected_scheme(config: ModelConfig, site: Site, path: str, part: str, quantize: str | None) -> str | None:
    """How one layer's array is quantised, by the user's wish or as the config says that its files have it."""
    if not _can_quantize(site, part):
        return None
    stored = config.storage.quantized
    if not stored or site.kind not in stored.kinds or (quantize and stored.scheme != "mxfp4"):
        return quantize
    modules = [path, *(f"{path.rpartition('.')[0]}.0.{piece}" for piece in site.pieces)]
    aliases = (module.replace(*alias, 1) for module in modules for alias in config.storage.aliases)
    return stored.scheme if stored.covers([*modules, *(file_name(config, x) for x in modules), *aliases]) else None


def _by_form(forms: Sequence[Hashable], stack: Callable[[list[int]], Any]) -> Any:
    """A site's weight, from each layer's form and a function that stacks some layers of one form."""
    distinct = list(dict.fromkeys(forms))
    parts = tuple(stack([layer for layer, own in enumerate(forms) if own == form]) for form in distinct)
    return parts[0] if len(parts) == 1 else Mixed(parts, tuple(map(distinct.index, forms)))


def _held(tensor: np.ndarray, site: Site, kernels: Kernels, dtype: np.dtype) -> Any:
    if site.kind in ("parameter", "buffer"):
        return tensor.astype(np.float32)
    if dtype == np.float16 and (peak := np.abs(tensor.astype(np.float32)).max()) > np.finfo(dtype).max:
        raise InputError(f'{site.name} holds {peak:.3g}, which float16 cannot. Load the model with dtype="float32".')
    return kernels.hold(tensor, dtype) if tensor.ndim == 2 else tensor.astype(dtype)


def _kept_form(pieces: list[Piece], quantize: str | None) -> Hashable:
    """What tells the quantised form that one layer's matrix is held in from others, or None if it is held expanded."""
    schemes = {piece.form if piece.form in NAMES else None for piece in pieces}
    if quantize and schemes != {"mxfp4"}:
        return quantize
    grids = {piece.homes[SCALES].shape for piece in pieces if SCALES in piece.homes}
    return None if None in schemes or len(grids) > 1 else (*schemes, *grids)


def read_site(checkpoint: Checkpoint, site: Site, part: str, holding: Holding) -> Any:
    """One site's weight or bias on the device, read and converted a layer at a time."""
    kernels, dtype, quantize, mesh = holding
    own = [checkpoint.pieces[path, part] for path in site.paths]
    forms = [_kept_form(pieces, quantize) if _can_quantize(site, part) else None for pieces in own]
    plain = {piece.form for pieces, form in zip(own, forms, strict=True) if not form for piece in pieces}

    def held(found: Any, form: Hashable) -> Any:
        if isinstance(found, quantizing.Quantized):
            if form and (form != quantize or found.scheme == quantize):
                return dataclasses.replace(found, dtype=dtype)
            found = np.asarray(found.expand())
        if form and quantize:
            return quantizing.quantize(found, quantize, dtype)
        # The layers of one stack must be held in one type.
        return _held(found.astype(np.float32) if len(plain) > 1 else found, site, kernels, dtype)

    def converted(layer: int, rows: slice | None = None) -> Any:
        """Rows past the last are zeros."""
        rows = rows or slice(0, site.shape[0])
        count = max(0, min(rows.stop, site.shape[0]) - rows.start)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros((rows.stop - rows.start - count, *arrays[0].shape[1:]), arrays[0].dtype)
            return arrays[0] if len(arrays) == 1 and not len(zeros) else np.concatenate([*arrays[:count], zeros])

        found = read_rows(own[layer], rows if count else slice(0, 1))
        return jax.tree.map(joined, *(held(each, forms[layer]) for each in found))

    def on_device(rows: slice | None = None) -> Any:
        if site.layers is None:
            return jax.block_until_ready(kernels.place(converted(0, rows)))
        return _by_form(forms, lambda layers: kernels.stack((converted(n, rows) for n in layers), len(layers)))

    if mesh is None:
        return on_device()
    if len(site.parts[part]) == 2 and not site.vision:
        return sharded.assemble(on_device, site.shape[0], mesh)
    return jax.tree.map(
        lambda *layers: sharded.on_every_device(layers[0] if site.layers is None else np.stack(layers), mesh),
        *map(converted, range(len(own))),
    )
