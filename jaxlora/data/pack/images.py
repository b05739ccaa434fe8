"""Finding the images in packed rows, and giving the rows their positions and their pixels."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np

from jaxlora.batch import Array, Batch, Images, Patches
from jaxlora.data.images.picture import Picture, picture_of
from jaxlora.errors import InputError


def image_slots(tokens: Array) -> Iterator[tuple[Picture, np.ndarray]]:
    """Each image of one row, with its slots. No branch starts inside an image, so its slots follow each other."""
    slots = np.flatnonzero(np.asarray(tokens) < 0)
    while len(slots):
        picture = picture_of(int(tokens[slots[0]]))
        own, slots = np.split(slots, [picture.tokens])
        if np.count_nonzero(tokens[own] == picture.id) != picture.tokens:
            raise InputError("These token ids hold only a part of an image. Never cut a sequence inside one.")
        yield picture, own


def images_of(tokens: Array, positions: Array, end: Array) -> Images:
    """For rows as in `Batch`. On three axes, a tile takes only as many positions as its longer side has tokens."""
    axes = np.repeat(np.asarray(positions, np.int32)[..., None], 3, -1)
    reach = np.tile(np.arange(axes.shape[1], dtype=np.int32), (len(axes), 1))
    for row, ids in enumerate(np.asarray(tokens)):
        for picture, slots in image_slots(ids):
            for rows, columns in picture.grids:
                own, slots = np.split(slots, [rows * columns])
                axes[row, own] = axes[row, own[0], 0] + np.array(list(np.ndindex(1, rows, columns)))
                axes[row, own[-1] + 1 : end[row, own[-1]]] -= len(own) - max(rows, columns)
                reach[row, own] = own[-1]
    return Images(axes, reach)


def room_for(count: int, grain: int) -> int:
    """1, 2, 3, 4, 6, 8, 12 or so many times `grain`, so that a tower is compiled for few sizes."""
    return next(size for n in itertools.count() for size in (grain << n, grain * (3 << n >> 1)) if size >= count)


def with_images(batch: Batch) -> Batch:
    return dataclasses.replace(batch, images=images_of(batch.tokens, batch.positions, batch.end))


def with_patches(batch: Batch, side: int, grain: int, rows: Collection[int] | None = None, full: bool = False) -> Batch:
    """`batch` with its pixels, or with those of some `rows`, and room for a multiple of `grain` tokens in each row.

    The room is that of the row with the most image tokens or, if `full`, enough for any row.
    """
    assert batch.images is not None
    most = -(-batch.tokens.shape[1] // grain) * grain
    size = most if full else min(most, room_for(int((batch.tokens < 0).sum(1).max()), grain))

    def of_row(row: int) -> Patches:
        found = image_slots(batch.tokens[row]) if rows is None or row in rows else ()
        return Patches.of([tile for picture, _ in found for tile in picture.tiles()], side, size)

    patches = jax.tree.map(lambda *arrays: np.stack(arrays), *map(of_row, range(len(batch.row))))
    return dataclasses.replace(batch, images=dataclasses.replace(batch.images, patches=patches))


def pixel_reader(pictures: Sequence[Picture]) -> Callable[[Batch], Batch]:
    """What adds the pixels to batches of these pictures, whatever the model."""
    if not pictures:
        return lambda batch: batch
    grain = math.gcd(*{rows * columns for each in pictures for rows, columns in each.grids})
    return functools.partial(with_patches, side=pictures[0].processor.side, grain=grain)
