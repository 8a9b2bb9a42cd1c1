"""Images as people really save them, and which mmproj file belongs to a model."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from magnitude.api import patches_of, resized
from magnitude.checkpoint.layout import mmproj_for
from magnitude.engine import images
from magnitude.engine.images import EncodedImage, UnreadableImage
from tests.vision.models import data_url, picture, saved

RED, WHITE = (200, 30, 40), (255, 255, 255)
PNG = saved(picture(90, 60))


def plain(mode="RGB", colour=RED):
    return Image.new(mode, (16, 8), colour)


def turned():
    (exif := Image.Exif())[0x0112] = 6
    (image := Image.new("RGB", (32, 16), WHITE)).paste(RED, (0, 0, 16, 16))
    return saved(image, "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        *((saved(plain(), format), RED) for format in images.FORMATS),
        (saved(plain(), "JPEG", progressive=True), RED),
        (saved(plain(), "GIF", save_all=True, append_images=[plain(colour=WHITE)]), RED),
        (saved(plain().convert("CMYK"), "JPEG"), RED),
        (saved(plain().quantize()), RED),
        (saved(plain().quantize(), transparency=0), WHITE),
        (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
        (saved(plain("RGBA", (0, 0, 0, 128))), (127,) * 3),
        (saved(plain("LA", (0, 0))), WHITE),
        (saved(plain("L", 90)), (90,) * 3),
        (saved(plain("I;16", 90 * 257)), (90,) * 3),
        (saved(plain("1", 1)), WHITE),
    ],
    ids=lambda value: "",
)
def test_each_kind_of_file_gives_what_a_viewer_shows(file, colour):
    pixels = np.asarray(EncodedImage(file).pixels()).astype(int)
    assert pixels.shape == (8, 16, 3) and abs(pixels - colour).max() <= 3


def test_a_photograph_is_turned_upright():
    image = EncodedImage(turned())
    assert image.size() == (16, 32)
    assert abs(np.asarray(image.pixels())[[2, -2], 8].astype(int) - [RED, WHITE]).max() < 8


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_pillows(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = saved(picture(24, 16), format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert np.array_equal(EncodedImage(file).pixels(), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_faulty_metadata_does_not_cost_the_picture(format):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0})
    random, sizes, image = np.random.default_rng(0), set(), plain()
    for _ in range(300):
        block = np.frombuffer(exif.tobytes(), np.uint8).copy()
        block[random.integers(6, len(block), size=2)] = random.integers(13, size=2)
        cut = block[: random.integers(6, 4 * len(block))].tobytes()
        sizes.add(EncodedImage(saved(image, format, exif=cut)).pixels().size)
    assert sizes == {(16, 8), (8, 16)}


@pytest.mark.parametrize("size", [(90, 60), (90, 64), (96, 60), (211, 33), (2, 1), (3, 170)])
def test_resizing_in_bands_gives_pillows_pixels(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    bicubic = Image.Resampling.BICUBIC
    expected = image.resize((size[0], image.height), bicubic).resize(size, bicubic)
    assert np.array_equal(resized(image, size, bicubic), expected)


@pytest.mark.parametrize("size", [(64, 80), (80, 64), (64, 16)])
def test_no_part_of_an_image_is_left_out_of_its_patches(size):
    with pytest.raises(ValueError, match="multiples of 32"):
        patches_of(Image.new("RGB", size), 16, 2)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
def test_decoded_pixels_do_not_keep_their_file(format):
    """Their cache counts only the pixels."""
    assert type(EncodedImage(saved(plain(), format)).pixels()) is Image.Image


def test_base64_given_as_bytes_does_not_spoil_the_same_as_text():
    encoded = base64.b64encode(saved(picture(33, 21)))
    with pytest.raises(UnreadableImage):
        EncodedImage(encoded).size()
    assert EncodedImage(encoded.decode()).size() == (33, 21)


def test_base64_as_clients_write_it():
    bare = base64.b64encode(PNG).decode()
    for text in bare, bare.rstrip("="), base64.encodebytes(PNG).decode(), data_url(PNG):
        assert EncodedImage(text).pixels().tobytes() == picture(90, 60).tobytes()


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PNG[: len(PNG) // 2], "is damaged"),
        (saved(picture(90, 60), "JPEG")[:700], "is damaged"),
        *((claiming(side, side), "over 64 million pixels") for side in (8001, 10000, 100000)),
        *((claiming(*size), "a side of over 65,535") for size in [(1, 65536), (60_000_000, 1)]),
        ("data:image/png;base64,\ud800", "not valid base64"),
        (saved(plain(), "TIFF"), "not a PNG"),
        (b"", "not a PNG"),
        ("http://localhost/a,b.png", "none is fetched"),
        ("file:///a.png", "none is fetched"),
        ("/home/me/a.png", "not a PNG|no path is opened"),
        ("data:image/png;base64,é", "not valid base64"),
    ],
    ids=lambda value: "",
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_what_cannot_be_read_is_refused_with_its_cause(data, cause):
    for _ in range(2):
        with pytest.raises(UnreadableImage, match=cause):
            EncodedImage(data).size()


@pytest.mark.parametrize("format", images.FORMATS)
def test_any_damage_gives_an_image_or_a_refusal(format):
    random, refused = np.random.default_rng(0), 0
    whole = np.frombuffer(saved(picture(24, 16), format), np.uint8)
    for _ in range(300):
        file = whole[: random.integers(10, 2 * len(whole))].copy()
        file[random.integers(min(len(file), 80), size=2)] = random.integers(256, size=2)
        try:
            assert EncodedImage(file.tobytes()).pixels().mode == "RGB"
        except UnreadableImage:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], "mmproj-F16.gguf"),
        (["Qwen3.5-9B-Q8_0.gguf", "BF16/Qwen3.5-9B-BF16.gguf", "mmproj-model-f16.gguf"], 2),
        (["Qwen3.6-9B-Q8_0.gguf", "mmproj-Qwen3.5-9B-Q8_0.gguf", "mmproj-F16.gguf"], 1),
        (["qwen3.5-9b.mmproj-f16.gguf"], 0),
        (["Qwen3.6-9B-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-Qwen3.6-9B-f16.gguf"], None),
        (["._mmproj-F16.gguf"], None),
    ],
)
def test_an_mmproj_file_is_taken_only_if_it_is_the_models(others, found):
    model = "Qwen3.5-9B-UD-Q4_K_XL.gguf"
    assert mmproj_for(model, [model, *others]) == (others[found] if type(found) is int else found)


@pytest.mark.parametrize(
    ("model", "tower", "others"),
    [
        ("gemma-4-E2B_q4_0-it", "gemma-4-E2B-it-mmproj", ["gemma-4-E4B-it-mmproj"]),
        (
            "gemma-4-E2B_q4_0-it",
            "gemma-4-E2B-it-mmproj",
            ["gemma-4-E2B-mmproj", "gemma-4-E2B_q4_0"],
        ),
        ("gemma-4-E2B_q4_0", "gemma-4-E2B-mmproj", ["gemma-4-E2B-it-mmproj"]),
        ("Seer-IQ2_XXS-v2", "mmproj-Seer-v2-F16", ["mmproj-Seer-v1-F16"]),
        ("Seer-Q4_K_M-imat", "mmproj-Seer-F16", ["mmproj-Other-F16"]),
    ],
)
def test_a_name_may_go_on_after_its_quantization(model, tower, others):
    names = [f"{name}.gguf" for name in (model, tower, *others)]
    assert mmproj_for(names[0], names) == names[1]
