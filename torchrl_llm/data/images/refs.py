"""`ImageRef`: a reference to an image's bytes, which stay in their file until they are needed.

Two references are equal if their bytes are. Bytes that are in memory exist once in a process, however many
references, rows and buffers have them.
"""

import base64
import contextlib
import hashlib
import io
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...utils.checks import require_extra

MAX_BYTES = 100_000_000
MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_ORIENTATION = 0x0112
# For each of EXIF's orientations but the first, the Pillow transposition that sets the picture upright.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class Location(NamedTuple):
    """Some bytes of a file, whose path is absolute."""

    path: str
    offset: int
    size: int


class _Content:
    """Wraps bytes, which take no weak reference themselves."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_in_memory: "weakref.WeakValueDictionary[str, _Content]" = weakref.WeakValueDictionary()


class ImageRef:
    """An image in a prompt or a message, as `load_prompts` and `ImageRef.of` make it.

    Attributes:
        digest: a hash of the file's bytes, as 32 hexadecimal digits.

    Example:
        >>> from PIL import Image
        >>> from torchrl_llm import ImageRef
        >>> image = ImageRef.of(Image.new("LA", (3, 2)))
        >>> image.open().mode, image.open().getpixel((0, 0))  # What is transparent is shown on white.
        ('RGB', (255, 255, 255))
    """

    __slots__ = ("_content", "_location", "digest")

    def __init__(self, _digest: str, _location: Location | None = None, _data: bytes | None = None) -> None:
        self.digest, self._location = _digest, _location
        self._content = None if _data is None else _in_memory.setdefault(_digest, _Content(_data))

    @classmethod
    def of(cls, image: Any) -> "ImageRef":
        """A reference that holds an image in memory. It takes a Pillow image, or the bytes of a file."""
        if isinstance(image, ImageRef):
            return image
        if not (isinstance(image, bytes | bytearray) or is_picture(image)):
            raise TypeError(f"expected a Pillow image or the bytes of a file, not {image!r:.60}")
        data = bytes(image) if isinstance(image, bytes | bytearray) else encoded(image)
        check(data)
        return cls(digest_of(data), _data=data)

    def read(self) -> bytes:
        """The bytes of the image's file."""
        if (content := _in_memory.get(self.digest)) is not None:
            return content.data
        assert self._location is not None
        path, offset, size = self._location
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                data = file.read(size)
        except OSError as error:
            raise ValueError(f"{path} had an image, but can no longer be read ({error.strerror})") from None
        if digest_of(data) != self.digest:
            raise ValueError(f"{path} has changed since the prompts were loaded")
        return data

    def open(self) -> Any:
        """The picture as a viewer shows it: a Pillow image in RGB, upright, and on white."""
        return _as_shown(_opened(self.read()))

    def as_url(self) -> str:
        """The file as a `data:` address, which is how an agent sends an image."""
        data = self.read()
        return f"data:{_opened(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"

    def _held(self) -> "ImageRef":
        """An equal reference that has the bytes in memory, and takes them along to another process."""
        return ImageRef(self.digest, _data=self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRef, (self.digest, self._location, self._content and self._content.data)

    def __deepcopy__(self, memo: object) -> "ImageRef":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageRef) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        # Problems and fingerprints are told apart by this text, so it must not depend on the file's place.
        return f"<image {self.digest}>"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_picture(value: Any) -> bool:
    """Whether this is a Pillow image or an `ImageRef`."""
    return isinstance(value, ImageRef) or hasattr(value, "getpixel")


def encoded(picture: Any) -> bytes:
    """A Pillow image as the bytes of a PNG file, which loses nothing of how it is shown."""
    _check_header(picture)
    _as_shown(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def check(data: bytes) -> None:
    """Raise a ValueError unless these are the bytes of a whole image within the limits."""
    picture = _opened(data)
    with _decoding():
        if picture.format == "PNG":  # Its checksums show any damage, without decoding.
            picture.verify()
        else:
            picture.draft(None, (1, 1))
            picture.load()


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"the image has over {MAX_BYTES:,} bytes")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's readers raise many kinds.
        raise ValueError(f"the image is damaged or cut off ({error})") from None


def _opened(data: bytes) -> Any:
    require_extra("vision", "reading an image")
    from PIL import Image

    check_bytes(len(data))
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        raise ValueError(f"the image has over {limit:,} pixels") from None
    except Exception:
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("this is a Git LFS pointer; fetch the image with `git lfs pull`") from None
        raise ValueError(f"this is damaged, or not an image in one of {', '.join(FORMATS)}") from None
    _check_header(picture)
    return picture


def _check_header(picture: Any) -> None:
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise ValueError(
            f"the image has {picture.width:,} x {picture.height:,} pixels, and may have 1 to {MAX_PIXELS:,}"
        )
    if picture.mode in ("I", "F"):
        raise ValueError(
            "the image has signed or 32-bit values, of which none is known to be white; convert it to "
            "unsigned 8 or 16 bits"
        )


def _as_shown(picture: Any) -> Any:
    from PIL import Image

    with _decoding():
        picture.load()
    turn = None
    # A viewer passes over damaged EXIF data. `exif_transpose` fails on it, and also on writing it back.
    with contextlib.suppress(Exception):
        turn = _UPRIGHT.get(picture.getexif().get(_ORIENTATION))
    if picture.mode.startswith("I;16"):
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    shown = picture.convert("RGB")
    shown.info = {}
    return shown.transpose(Image.Transpose[turn]) if turn else shown


def _in_eight_bits(picture: Any) -> Any:
    """Sixteen-bit grey, on white. A plain conversion would clip all but the darkest greys to white."""
    import numpy as np
    from PIL import Image

    values = np.asarray(picture).astype(np.int32)
    values[values == picture.info.get("transparency", -1)] = 65535
    return Image.fromarray(((values + 128) // 257).astype(np.uint8))
