"""An image's bytes as the upright RGB picture that a viewer shows."""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxlora.data.limits import IMAGE_PIXELS
from jaxlora.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_ORIENTATION = 0x0112
_TOO_LARGE = f"more than {IMAGE_PIXELS:,} pixels, which is the limit. Scale it down."
_OTHERS = {b"%PDF": "a PDF", b"ftyphei": "in HEIC", b"<svg": "in SVG", b"<html": "a web page", b"git-lfs": "a pointer"}


def decode(content: bytes, name: str) -> "Image":
    with _opened(content, name) as image:
        return as_shown(image, name)


def measure(content: bytes, name: str) -> tuple[int, int]:
    """The upright height and width. The whole file is decoded, so that a broken one is found before it is needed."""
    with _opened(content, name) as image:
        if image.format not in ("JPEG", "MPO"):
            return as_shown(image, name).size[::-1]
        width, height = image.size
        image.draft(image.mode, (1, 1))  # Reads all the data in a fraction of the time.
        image.load()
        return (width, height) if _orientation(image) > 4 else (height, width)


@contextlib.contextmanager
def _opened(content: bytes, name: str) -> Iterator["Image"]:
    from PIL import Image

    Image.init()
    with _refusing(name, content):
        image = Image.open(io.BytesIO(content), formats=[each for each in _FORMATS if each in Image.OPEN])
        _check_size(image, name)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise InputError(f"The image {name} has several pages. Save each as an image of its own.")
        yield image


@contextlib.contextmanager
def _refusing(name: str, content: bytes = b"") -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"The image {name} has {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        what = next((what for sign, what in _OTHERS.items() if sign in content[:400]), "not in a known format")
        advice = "Fetch the image with `git lfs pull`" if what == "a pointer" else "Save it as PNG, JPEG or WebP"
        raise InputError(f"The image {name} is {what if content else 'empty'}. {advice}.") from error
    except Exception as error:  # Each of Pillow's readers fails in its own way.
        raise InputError(f"The image {name} is broken ({first_line(error)}). Copy or save it again.") from error


def _check_size(image: "Image", name: str) -> None:
    if image.width * image.height > IMAGE_PIXELS:
        raise InputError(f"The image {name} is {image.width:,} x {image.height:,}, and so has {_TOO_LARGE}")
    if not image.width or not image.height:
        raise InputError(f"The image {name} has no pixels.")


def _orientation(image: "Image") -> int:
    try:
        turn = image.getexif().get(_ORIENTATION, 1)
    except Exception:  # Viewers pass over tags that they cannot read.
        return 1
    return int(turn) if turn in range(1, 9) else 1


def as_shown(image: "Image", name: str) -> "Image":
    """`image` turned by its EXIF tag, in 8-bit RGB, and on white where it is transparent."""
    from PIL import Image

    _check_size(image, name)
    with _refusing(name):
        image.load()
        turn = _orientation(image)
        image = _in_eight_bits(image) if image.mode[0] in "IF" else image
        image = _by_profile(image) if image.mode == "CMYK" else image
        if image.has_transparency_data:
            colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours)
        image = image.convert("RGB")
    image.info = {}
    return image if turn == 1 else image.transpose(Image.Transpose((0, 3, 1, 5, 4, 6, 2)[turn - 2]))


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow would clip grey values at 255, which leaves nearly all of a 16-bit picture white."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, np.float32))
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((each for each in whites if values.max() <= each), values.max())
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))


def _by_profile(image: "Image") -> "Image":
    """Inks have no colours but those that the file's own profile gives them."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError, ImportError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image
