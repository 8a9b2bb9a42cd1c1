"""What an architecture contributes so that its models can see."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from attrs import frozen

from magnitude.graph.graph import Graph
from magnitude.graph.primitives import row_input
from magnitude.graph.rotary import POSITION_AXES
from magnitude.graph.value import Value
from magnitude.weights.formats import Floats

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

EMBEDDINGS, IS_IMAGE, POSITION_OFFSETS = "image embeddings", "is image", "position offsets"
"""The inputs of a language model that can see."""
_BANDS = 4


@frozen
class ImageLayout:
    """What an image of some size becomes in a prompt."""

    text: str
    """It has the tower's `placeholder` once for each embedding."""
    grid: tuple[int, int] | None = None
    """The embeddings' rows and columns, for a model that takes `position_offsets`."""


@frozen(kw_only=True)
class VisionTower:
    """Turns an image into embeddings. Both graphs are a `Graph.encoder` with one output."""

    placeholder: str
    """The spelling of the token whose embedding an image's replaces."""
    lay_out: Callable[[int, int], ImageLayout]
    """Takes an image's width and height."""
    tiles: "Callable[[Image], Iterable[Mapping[str, Floats]]]"
    """Cuts an RGB image into the inputs of `encoder`, with a row for each patch. Only the patches
    of one tile attend to each other."""
    encoder: Graph
    projector: Graph
    """Its one input has the outputs of as many consecutive patches as fit, and it gives an
    embedding for them."""


def with_images(embedded: Value) -> Value:
    """A token's embedding, or the image's that replaces it."""
    return embedded * (1 - row_input(IS_IMAGE, 1)) + row_input(EMBEDDINGS, embedded.width)


def position_offsets() -> Value:
    """The offsets for `rope`, by Qwen2-VL's rule. In an image that starts at position p, the axes
    hold p, p + row and p + column, and the text goes on from p + its longer side."""
    return row_input(POSITION_OFFSETS, POSITION_AXES)


def resized(image: "Image", size: tuple[int, int], resample: "Resampling") -> "Image":
    """Pillow's `resize` on several threads, since on one it rivals a GPU's whole tower. The width
    changes first, as in torchvision, where Pillow's order depends on its version. Each pass is
    divided along the side that it keeps, so the bands leave no seams."""
    from PIL.Image import new

    def band(source: "Image", target: "Image", ends: tuple[int, int]) -> None:
        first, last = ends
        if target.height == source.height:
            box, shape = (0, first, source.width, last), (target.width, last - first)
        else:
            box, shape = (first, 0, last, source.height), (last - first, target.height)
        target.paste(source.crop(box).resize(shape, resample), box[:2])

    with ThreadPoolExecutor(_BANDS, "magnitude-resize") as threads:
        for step, kept in ((size[0], image.height), image.height), (size, size[0]):
            if step != image.size:
                target = new(image.mode, step, None)
                ends = sorted({kept * index // _BANDS for index in range(_BANDS + 1)})
                list(threads.map(partial(band, image, target), pairwise(ends)))
                image = target
    return image


def patches_of(image: "Image", size: int, merge: int) -> tuple[Floats, Floats]:
    """Each patch's pixels from 0 to 255, by row, column and channel; and its row and column. The
    patches of each `merge` x `merge` block are consecutive, and the blocks go row by row."""
    height = size * merge
    if image.height % height or image.width % height:
        raise ValueError(f"the sides of an image must be multiples of {height}, not {image.size}")
    rows, columns = image.height // height, image.width // height
    pixels = np.empty((rows, columns, merge, merge, size, 3 * size), np.float32)

    def fill(row: int) -> None:
        band = np.asarray(image.crop((0, row * height, image.width, (row + 1) * height)))
        pixels[row] = band.reshape(merge, size, columns, merge, 3 * size).transpose(2, 0, 3, 1, 4)

    image.load()
    with ThreadPoolExecutor(_BANDS, "magnitude-patches") as threads:
        list(threads.map(fill, range(rows)))
    places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
    ordered = places.transpose(1, 3, 2, 4, 0).astype(np.float32, order="C")
    return pixels.reshape(-1, 3 * size * size), ordered.reshape(-1, 2)
