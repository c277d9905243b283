"""Making users' pictures and masks into what a job takes, as the command line does."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bulkhead._image import Image
from bulkhead.errors import Invalid
from bulkhead.job_pb2 import Pixels

if TYPE_CHECKING:
    import PIL.Image

SIDE_MULTIPLE = 16
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by channels
THRESHOLD = bytes(128) + b"\xff" * 128
WHITE_ON_TRANSPARENT = (
    "the mask's transparent parts are repainted, not its white; for the reverse, put it on black"
)


def reframe(picture: Pixels, width: int, height: int) -> Pixels:
    """The same pixels from the top left corner: cut off, or with the edges drawn out."""
    if (width, height) == (picture.width, picture.height):
        return picture
    data, channels = picture.data, picture.channels
    starts = range(0, len(data), picture.width * channels)[:height]
    rows = [data[start : start + min(width, picture.width) * channels] for start in starts]
    rows = [row + row[-channels:] * (width - picture.width) for row in rows]
    rows += rows[-1:] * (height - picture.height)
    return Pixels(width=width, height=height, channels=channels, data=b"".join(rows))


def _from_buffer(source: Any, what: str) -> Pixels:
    try:
        values = memoryview(source)
    except TypeError:
        kind = type(source).__name__
        raise Invalid(f"the {what} must be an image, an array or a path, not {kind}") from None
    shape = values.shape or ()
    height, width, channels = (*shape, 1)[:3] if len(shape) in (2, 3) else (0, 0, 0)
    if values.format not in ("B", "?") or not height * width or channels not in MODES:
        raise Invalid(
            f"the {what} must be uint8 [height, width] or [height, width, channels], "
            f"not {list(shape)} of the format {values.format!r}"
        )
    data = values.tobytes()
    if values.format == "?":
        data = data.replace(b"\1", b"\xff")
    return Pixels(width=width, height=height, channels=channels, data=data)


def _is_white_where_opaque(picture: PIL.Image.Image) -> bool:
    counts = picture.histogram(picture.getchannel("A").point(list(THRESHOLD)))  # 256 a channel
    return any(counts) and not any(any(counts[start : start + 240]) for start in (0, 256, 512))


def _from_pillow(picture: PIL.Image.Image, channels: int, notes: list[str]) -> Pixels:
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # which convert() would clip
        picture = picture.convert("I").point(lambda level: level / 256)
    picture = picture.convert("RGBA")
    alpha = picture.getchannel("A")
    if channels == 1:
        by_alpha = any(alpha.histogram()[:128])
        if by_alpha and _is_white_where_opaque(picture):
            notes.append(WHITE_ON_TRANSPARENT)
        picture = PIL.ImageOps.invert(alpha) if by_alpha else picture.convert("L")
    else:
        if any(alpha.histogram()[:255]):
            notes.append("the image's transparent parts were put on white")
        picture = PIL.Image.composite(picture, PIL.Image.new("RGB", picture.size, "white"), alpha)
    data = picture.tobytes()
    return Pixels(width=picture.width, height=picture.height, channels=channels, data=data)


def _read(source: Any, what: str, channels: int, notes: list[str]) -> Pixels:
    """Pillow is needed only for a file, and to change the channels."""
    if hasattr(source, "getbands"):
        return _from_pillow(source, channels, notes)
    if isinstance(source, str | os.PathLike):
        import PIL.Image

        with PIL.Image.open(source) as opened:
            return _from_pillow(opened, channels, notes)
    if isinstance(source, Image):
        source = memoryview(source.pixels).cast("B", (source.height, source.width, source.channels))
    given = _from_buffer(source, what)
    if given.channels == channels:
        return given
    import PIL.Image

    picture = PIL.Image.frombytes(MODES[given.channels], (given.width, given.height), given.data)
    return _from_pillow(picture, channels, notes)


@dataclass(frozen=True)
class Fitted:
    image: Pixels
    mask: Pixels | None
    size: tuple[int, int]  # what the user expects back
    notes: list[str]


def fit(image_source: object, mask_source: object) -> Fitted:
    notes: list[str] = []
    image, mask = _read(image_source, "image", 3, notes), None
    size = image.width, image.height
    width, height = (side + -side % SIDE_MULTIPLE for side in size)
    if (width, height) != size:
        notes.append(
            f"the {image.width}x{image.height} image was padded to {width}x{height}, "
            f"a multiple of {SIDE_MULTIPLE}, and the result cropped back"
        )
    if mask_source is not None:
        mask = _read(mask_source, "mask", 1, notes)
        if (mask.width, mask.height) != size:
            raise Invalid(
                f"the mask is {mask.width}x{mask.height} "
                f"but the image is {image.width}x{image.height}"
            )
        mask.data = mask.data.translate(THRESHOLD)
        if 255 not in mask.data:
            notes.append("the mask has no white or transparent pixel, so nothing is repainted")
        mask = reframe(mask, width, height)
    return Fitted(reframe(image, width, height), mask, size, notes)
