"""Turns a prompt's images into its inputs. A tower runs on a thread of its own, so that only the
sequences that need an image wait for it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from magnitude.engine.encoding import EncoderInput, EncoderRunner
from magnitude.engine.images import EncodedImage
from magnitude.engine.sequence import NoRoomForInput, RowInput
from magnitude.errors import MagnitudeError
from magnitude.graph.rotary import POSITION_AXES
from magnitude.interfaces.vision import (
    EMBEDDINGS,
    IS_IMAGE,
    POSITION_OFFSETS,
    ImageLayout,
    VisionTower,
)
from magnitude.utils.log import size_text
from magnitude.utils.lru import SizedLru
from magnitude.weights.formats import Floats

_CACHE_BYTES = 128_000_000
_NO_END = 2**31
PlacedImage = tuple[EncodedImage, ImageLayout, NDArray[np.intp]]
"""An image, its layout, and the positions of its placeholders."""


class TowerLoader(Protocol):
    identity: str
    """It changes whenever an image's embeddings may."""

    def needed_bytes(self) -> int:
        """What the tower takes of the model's own device."""

    def can_spill(self) -> bool:
        """Whether the CPU can hold it instead."""

    def load(self, spilled: bool, held: ExitStack) -> tuple[EncoderRunner, EncoderRunner]:
        """Gives the runners of the encoder and of the projector."""


class ImageEncoder:
    """It loads the tower for the first image. `inputs` is safe on any thread, and all else is for
    the engine's."""

    def __init__(self, tower: VisionTower, loader: TowerLoader, bidirectional: bool) -> None:
        self.tower, self._loader, self._bidirectional = tower, loader, bidirectional
        self.reserve: Callable[[int], bool] = lambda size: True
        """Takes memory from the budget of pages, if that can spare it, or gives some back."""
        self._thread = ThreadPoolExecutor(1, "magnitude-vision")
        self._reserved: int | None = None
        self._runners: tuple[EncoderRunner, EncoderRunner] | None = None
        self._spilled = self._closing = False
        self._held = ExitStack()
        self._encoded: SizedLru[Floats] = SizedLru(_CACHE_BYTES)
        self._under_way: WeakValueDictionary[bytes, Future[Floats]] = WeakValueDictionary()

    def inputs(self, images: Sequence[PlacedImage]) -> list[RowInput]:
        inputs = []
        for image, _, places in images:
            own, positions = _Embeddings(self, image, places), range(places[0], places[-1] + 1)
            digest = hashlib.sha256(self._loader.identity.encode() + image.digest).digest()
            inputs.append(
                RowInput(
                    name=EMBEDDINGS,
                    positions=positions,
                    digest=digest,
                    rows=own.rows,
                    pending=own.pending,
                )
            )
            inputs += (
                RowInput(
                    name=IS_IMAGE,
                    positions=range(run[0], run[-1] + 1),
                    rows=_ones,
                    bidirectional=self._bidirectional,
                )
                for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
            )
        if gridded := [(layout.grid, int(at[0])) for _, layout, at in images if layout.grid]:
            positions = range(first := gridded[0][1], _NO_END)
            rows = partial(_rows_or_last, _offsets(gridded), first)
            inputs.append(RowInput(name=POSITION_OFFSETS, positions=positions, rows=rows))
        return inputs

    def start(self, image: EncodedImage) -> Future[Floats]:
        """Sequences that need the same image at once share its encoding."""
        if job := self._under_way.get(image.digest):
            return job
        job = Future()
        if (encoded := self._encoded.get(image.digest)) is not None:
            job.set_result(encoded)
            return job
        try:
            self._find_room()
        except NoRoomForInput:
            raise
        except Exception as error:  # It must fail only the sequence that needs the image.
            job.set_exception(error)
            return job
        self._under_way[image.digest] = job
        self._thread.submit(self._work, image.digest, image, spilled=not self._reserved)
        return job

    def unload(self) -> bool:
        """Gives the tower's memory back to the pages, and says if there was any."""
        if not (size := self._reserved):
            return False
        self._thread.submit(self._free).result()
        self._reserved = None
        return self.reserve(-size)

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown(cancel_futures=True)
        self._free()

    def _find_room(self) -> None:
        """A tower that has spilled comes back as soon as an image finds room for it."""
        if self._reserved:
            return
        if self.reserve(size := self._loader.needed_bytes()):
            self._reserved = size
        elif self._reserved == 0 or self._loader.can_spill():
            self._reserved = 0
        else:
            raise NoRoomForInput(
                f"not enough memory: seeing an image takes {size_text(size)} more than the "
                "model and this conversation do; shorten it, or use a smaller model",
                size,
            )

    def _work(self, digest: bytes, image: EncodedImage, spilled: bool) -> None:
        """A job that no sequence holds any more was cancelled."""
        if (job := self._under_way.get(digest)) and not job.done():
            try:
                if spilled != self._spilled:
                    self._free()
                    self._spilled = spilled
                self._runners = self._runners or self._load(spilled)
                tiles = [*self._encode(image, *self._runners)]
                encoded = np.concatenate(tiles) if len(tiles) > 1 else tiles[0]
            except Exception as error:
                del self._under_way[digest]
                job.set_exception(error)
            else:
                self._encoded.put(digest, encoded, encoded.nbytes)
                job.set_result(encoded)

    def _load(self, spilled: bool) -> tuple[EncoderRunner, EncoderRunner]:
        with ExitStack() as held:
            runners = self._loader.load(spilled, held)
            self._held = held.pop_all()
        return runners

    def _encode(
        self, image: EncodedImage, encoder: EncoderRunner, projector: EncoderRunner
    ) -> Iterator[Floats]:
        ((name, merged),) = self.tower.projector.inputs.items()
        tiles = self.tower.tiles(image.pixels())
        items = (EncoderInput([0] * len(next(iter(tile.values()))), tile) for tile in tiles)
        for (patches,) in map(dict.values, encoder.run(items)):
            if self._closing:
                raise MagnitudeError("the engine was closed before the image was encoded")
            rows = patches.reshape(-1, merged.width)
            for (own,) in map(
                dict.values, projector.run([EncoderInput([0] * len(rows), {name: rows})])
            ):
                yield own.copy()

    def _free(self) -> None:
        self._runners = None
        self._held.close()


class _Embeddings:
    """One image of one prompt. It holds its embeddings only until the last have been read."""

    def __init__(self, encoder: ImageEncoder, image: EncodedImage, places: NDArray[np.intp]):
        self._encoder, self._image, self._places = encoder, image, places
        self._job: Future[Floats] | None = None

    def pending(self) -> Future[Floats]:
        self._job = self._job or self._encoder.start(self._image)
        return self._job

    def rows(self, positions: range) -> Floats:
        encoded = self.pending().result()
        if len(encoded) != len(self._places):
            raise ValueError("a tower must give an embedding for each placeholder")
        if positions.stop > self._places[-1]:
            self._job = None
        own = slice(*self._places.searchsorted([positions.start, positions.stop]))
        if own.stop - own.start == len(positions):
            return encoded[own]
        rows = np.zeros((len(positions), encoded.shape[1]), np.float32)
        rows[self._places[own] - positions.start] = encoded[own]
        return rows


def _ones(positions: range) -> Floats:
    return np.ones((len(positions), 1), np.float32)


def _offsets(images: Sequence[tuple[tuple[int, int], int]]) -> Floats:
    """`position_offsets` from the first image to the token after the last. Each image comes as its
    grid and its first position."""
    parts, shift, end = list[NDArray[np.intp]](), 0, images[0][1]
    for grid, start in images:
        count = grid[0] * grid[1]
        within = np.indices((1, *grid)).reshape(POSITION_AXES, count).T - np.arange(count)[:, None]
        parts += np.full((start - end, POSITION_AXES), shift), within + shift
        shift, end = shift + max(grid) - count, start + count
    return np.concatenate([*parts, np.full((1, POSITION_AXES), shift)], dtype=np.float32)


def _rows_or_last(rows: Floats, first: int, positions: range) -> Floats:
    return rows.take(np.arange(positions.start, positions.stop) - first, 0, mode="clip")
