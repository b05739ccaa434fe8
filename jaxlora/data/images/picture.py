"""An image as one model reads it, and the negative token id that stands for it.

Two images have the same placeholder tokens, and must never be taken for each other. So each token of a picture holds
that picture's own id, and whatever compares tokens also compares images.
"""

import dataclasses
import hashlib
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlora.data.images.originals import Original
from jaxlora.data.images.processors import Processor, Size
from jaxlora.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_lock = threading.RLock()
_pictures: "weakref.WeakValueDictionary[int, Picture]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Picture:
    """An image of a record or a prompt. It holds no pixels.

    `digest` depends on its content and on the processor's settings. `grids` has each tile's rows and columns of
    tokens, in the order in which the decoder reads them.
    """

    id: int
    digest: str
    grids: tuple[Size, ...]
    original: Original
    processor: Processor

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    def image(self) -> "Image":
        """Read the image again, upright and in RGB. A file that has changed since is refused.

        Example:
            >>> data.pictures[0].image().size
        """
        return self.original.image()

    def tiles(self) -> list[np.ndarray]:
        """Give each tile as the model's processor does, in float32, with the axes height, width and colour.

        Example:
            >>> [tile.shape for tile in data.pictures[0].tiles()]
        """
        return self.processor.tiles(self.image())

    def __repr__(self) -> str:
        height, width = self.original.size
        return f"Picture({width}x{height}, {self.tokens} tokens, {self.digest[:12]})"

    def __deepcopy__(self, memo: Any) -> "Picture":
        return self


def make_picture(original: Original, processor: Processor) -> Picture:
    """The one `Picture` of this content under these settings. Its id is known for as long as someone holds it."""
    try:
        grids = processor.grids(original.size)
    except InputError as error:
        raise InputError(f"The image {original.name} {error}") from error
    digest = hashlib.sha256(f"{original.digest} {processor!r}".encode()).hexdigest()
    # Tokens are sorted by their bytes, lowest first, so another highest byte leaves their order as it is.
    usual = int(digest[:8], 16)
    numbers = [(usual + (step << 24)) % 2**31 - 2**31 for step in range(128)]
    with _lock:
        held = {number: _pictures.get(number) for number in numbers if number < -256}  # Small ones mean "no token".
        if found := next((each for each in held.values() if each and each.digest == digest), None):
            return found
        number = next(number for number, each in held.items() if each is None)
        picture = _pictures[number] = Picture(number, digest, grids, original, processor)
        return picture


def picture_of(number: int) -> Picture:
    if (picture := _pictures.get(int(number))) is None:
        raise InputError(
            f"The token id {number} stands for no image that is loaded. Keep the data set or the encoded prompt that "
            "it came from, since that holds the image."
        )
    return picture


def pictures_in(ids: Iterable[int]) -> tuple[Picture, ...]:
    """Each picture that these token ids stand for, once, in the order in which they come."""
    numbers = ids[ids < 0].tolist() if isinstance(ids, np.ndarray) else ids
    return tuple(picture_of(number) for number in dict.fromkeys(numbers) if number < 0)


class PromptIds(list[int]):
    """Token ids that keep their `pictures` loaded."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        super().__init__(ids)
        self.pictures = pictures_in(self)
