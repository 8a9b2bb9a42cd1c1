"""Images as requests bring them, and their decoding."""

import base64
import hashlib
import io
import struct
from functools import cached_property
from typing import TYPE_CHECKING

from attrs import field, frozen

from magnitude.utils.lru import SizedLru

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS, MAX_FILE_BYTES = 64_000_000, 64 << 20
MAX_SIDE = 65_535
"""JPEG's own limit. Scaling takes memory for each row and column, however few the pixels are."""
_ENTRY_BYTES = 400
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What makes an image of each EXIF orientation upright."""
_sizes: SizedLru[tuple[int, int] | str] = SizedLru()
_just_decoded: "SizedLru[Image]" = SizedLru()


class UnreadableImage(Exception):
    """Its message goes after "the image"."""


@frozen(eq=False, slots=False)
class EncodedImage:
    """An image file. Agents send theirs again with each turn, which then costs only a digest."""

    data: bytes | str = field(repr=False)
    """The file, or its base64, perhaps as a data URL."""

    @cached_property
    def digest(self) -> bytes:
        """Text and bytes never share one, since the same characters are read differently."""
        data, is_text = self.data, isinstance(self.data, str)
        digest = hashlib.sha256(bytes([is_text]))
        digest.update(data.encode(errors="surrogatepass") if isinstance(data, str) else data)
        return digest.digest()

    def size(self) -> tuple[int, int]:
        """Its width and height. The first call decodes all of it, so that no damage shows later."""
        if not (size := _sizes.get(self.digest)):
            try:
                size = (image := self.pixels()).size
                _just_decoded.put(self.digest, image, 4 * image.width * image.height)
            except UnreadableImage as error:
                size = str(error)
            _sizes.put(self.digest, size, _ENTRY_BYTES)
        if isinstance(size, str):
            raise UnreadableImage(size)
        return size

    def pixels(self) -> "Image":
        """The first frame, upright and in RGB, with any transparency over white."""
        return _just_decoded.get(self.digest) or _decode(self._file())

    def _file(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        scheme, _, text = self.data.rpartition(",")
        if ":" in text or not (scheme[:5].lower() == "data:" or not scheme):
            raise UnreadableImage("is a URL, and none is fetched: send its bytes in base64")
        try:
            return base64.b64decode(text + "==")
        except ValueError:
            raise UnreadableImage("is not valid base64, and no path is opened") from None


def _decode(file: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    if len(file) > MAX_FILE_BYTES:
        raise UnreadableImage(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
    too_large = UnreadableImage(f"has over {MAX_PIXELS // 10**6} million pixels")
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        if max(image.size) > MAX_SIDE:
            raise UnreadableImage(f"has a side of over {MAX_SIDE:,} pixels")
        image.load()
        image = _upright(image)
        if image.mode == "I;16":  # Converting would clip its 16 bits, and not scale them.
            image = image.point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")  # This copy also lets go of the file, and of its decoder.
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableImage("is not a PNG, JPEG, WebP or GIF file") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImage(f"is damaged: {error}") from None


def _upright(image: "Image") -> "Image":
    """Pillow's `exif_transpose` also writes the metadata anew, which fails on any faulty tag."""
    from PIL import ExifTags, Image

    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers show such a file as it is stored.
        return image
    return image.transpose(Image.Transpose[turn]) if turn else image
