"""Running the vision tower ahead of the decoder. A frozen one sees each image once, and its results are cached."""

import dataclasses
import hashlib
import itertools
import os
import platform
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxlora
from jaxlora.batch import Array, Batch, Images, Patches
from jaxlora.data.images.picture import Picture
from jaxlora.data.pack.images import image_slots, images_of, room_for
from jaxlora.device_memory import bytes_of
from jaxlora.inference.feature_cache import feature_cache
from jaxlora.kernels import default_device
from jaxlora.kernels.compiling import KernelJit
from jaxlora.kernels.gpu.cards import offline_options
from jaxlora.lora.adapter import Adapter
from jaxlora.models.layers.layer import residual_dtype
from jaxlora.models.model import Model
from jaxlora.models.prompts import PromptRows
from jaxlora.models.vision import encode_images

_GRAIN = 32  # Tiles that differ in size are padded to a round multiple of this many tokens.
_encode = KernelJit(encode_images)
_ONE_AT_A_TIME = threading.Lock()  # So that two threads never work on the same image.


def adapts_tower(tree: Any) -> bool:
    """Whether any adapter in a pytree changes the tower or the projector."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Adapter))
    return any(isinstance(each, Adapter) and each.adapts_tower for each in found)


def grain_of(model: Model) -> int:
    return model.config.tower.tile_tokens or _GRAIN


class ImageEncoder:
    """A model's tower on some devices, with what `bound` changes of it.

    Each tile goes through by itself, so an image's features never depend on which others are read with it.
    """

    def __init__(self, model: Model, bound: Mapping[str, Any] = {}, devices: Sequence[Any] = ()) -> None:
        self._model, self._devices = model.original or model, devices or [default_device()]
        self._vision, self._dtype = model.config.tower, residual_dtype(model.dtype)
        self._bound = {site.name: bound[site.name] for site in self._vision.sites if site.name in bound}
        self._copies: dict[Any, Any] = {}

    def blank(self, tokens: Array) -> np.ndarray:
        return np.zeros((*tokens.shape, self._vision.depth * self._model.config.hidden_size), self._dtype)

    def features(self, tokens: Array, rows: Collection[int] | None = None) -> np.ndarray:
        """`Images.features` for token ids [R, T], or for some `rows` of them."""
        rows, features = range(len(tokens)) if rows is None else rows, self.blank(tokens)
        places = [(picture, row, slots) for row in rows for picture, slots in image_slots(tokens[row])]
        with _ONE_AT_A_TIME:
            found = self._of_pictures(list({picture.id: picture for picture, *_ in places}.values()))
        for picture, row, slots in places:
            features[row, slots] = found[picture.id].reshape(len(slots), -1)
        return features

    def _of_pictures(self, pictures: list[Picture]) -> dict[int, Any]:
        cache = None if self._bound else feature_cache()
        found: dict[int, Any] = {each.id: cache and cache.get(self._key(each), self._dtype) for each in pictures}
        missing = [each for each in pictures if found[each.id] is None]
        lanes = len(self._devices) * self._model.for_device(self._devices[0]).kernels.concurrent_batches
        for start in range(0, len(missing), 2 * lanes):
            threads, own = ThreadPoolExecutor(2 * lanes, "jaxlora-image"), missing[start : start + 2 * lanes]
            try:
                tiles = [tile for each in threads.map(Picture.tiles, own) for tile in each]
                results = threads.map(self._of_tile, tiles, map(self._copy_on, itertools.cycle(self._devices)))
                for picture in own:
                    found[picture.id] = np.concatenate([next(results) for _ in picture.grids])
                    if cache:
                        cache.put(self._key(picture), found[picture.id])
            finally:  # Ctrl-C should not wait for the tiles that have not started.
                threads.shutdown(wait=False, cancel_futures=True)
        return found

    def _copy_on(self, device: Any) -> tuple[Model, Any, threading.Semaphore]:
        """The tower and its changes on a device, and what limits the tiles that are in the device's memory at once."""
        if device not in self._copies:
            tower = self._model.tower_only().for_device(device)
            placed = jax.device_put(jax.tree.map(_local, (tower, self._bound)), device)
            self._copies[device] = *placed, threading.Semaphore(tower.kernels.concurrent_batches)
        return self._copies[device]

    def _of_tile(self, tile: np.ndarray, copy: tuple[Model, Any, threading.Semaphore]) -> np.ndarray:
        (tower, bound, turn), side = copy, self._vision.side
        count = tile.size // (3 * side**2)
        patches = Patches.of([tile], side, room_for(count, grain_of(tower)))
        with turn:
            return np.asarray(_encode(tower, bound, patches))[:count]

    def _key(self, picture: Picture) -> str:
        """It holds all that changes rounding too, so that a run's bits do not depend on what is cached."""
        device = self._devices[0]
        machine = device.device_kind, device.client.platform_version, platform.node(), os.cpu_count()
        settings = [os.environ.get(name) for name in ("XLA_FLAGS", "PJRT_NPROC")]
        model = self._model.tower_fingerprint, self._model.for_device(device).kernels
        facts = jaxlora.__version__, jax.__version__, machine, settings, model, picture.digest
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def attach(self, batch: Batch, rows: Collection[int] | None = None) -> Batch:
        images = _with_features(batch.images, self.features(batch.tokens, rows), self._bound)
        return dataclasses.replace(batch, images=images)


def _with_features(images: Any, features: np.ndarray, changes: Collection[str]) -> Images:
    return dataclasses.replace(images, features=features, patches=None, is_adapted=bool(changes))


def tower_bytes(model: Model, pictures: Sequence[Picture], device: Any) -> tuple[int, int]:
    """What a frozen tower takes on a device: its weights, and its work on the largest tile of `pictures`."""
    tower, place = model.tower_only().for_device(device), jax.sharding.make_single_device_sharding(device)
    size = room_for(max(rows * columns for each in pictures for rows, columns in each.grids), grain_of(model))
    given: Any = tower, {}, Patches.of([], model.config.tower.side, size)
    lowered = _encode.lower(*jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), given))
    analysis = lowered.compile(dict(offline_options(device)) or None).memory_analysis()
    return bytes_of(
        jax.tree.leaves(tower)
    ), analysis.temp_size_in_bytes * tower.kernels.concurrent_batches if analysis else 0


def _local(array: Any) -> Any:
    """One copy of an array that is the same on several devices."""
    return array.addressable_data(0) if isinstance(array, jax.Array) else array


def prompts_with_images(model: Model, bound: Mapping[str, Any], prompts: PromptRows, by_row: bool) -> PromptRows:
    """`prompts`, with the features of any images. `by_row`, each row has an adapter of its own in `bound`."""
    if not ((tokens := np.asarray(prompts.tokens)) < 0).any():
        return prompts

    def of_row(row: int) -> np.ndarray:
        own = {name: jax.tree.map(lambda x, n=name: x.take(row, int("*" in n)), bound[name]) for name in names}
        return ImageEncoder(model, own).features(tokens[row : row + 1])

    names = [site.name for site in model.tower_sites if site.name in bound]
    features = (
        np.concatenate(list(map(of_row, range(len(tokens)))))
        if by_row and names
        else ImageEncoder(model, bound).features(tokens)
    )
    images = images_of(tokens, prompts.positions, prompts.end)
    return prompts._replace(images=_with_features(images, features, names))
