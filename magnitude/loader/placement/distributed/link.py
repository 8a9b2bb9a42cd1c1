"""Messages between two ranks, over torch.distributed: JSON, then bytes. Nothing is unpickled."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn

import numpy as np

from magnitude.errors import MagnitudeError, OptionError, UnsupportedError
from magnitude.utils.log import notice
from magnitude.weights.formats import Bytes

Message = dict[str, Any]
NOTHING: Bytes = np.empty(0, np.uint8)
SILENCE_SECONDS = 15.0
"""After this long without a word, a rank counts as lost. One that is busy says so meanwhile."""
_JOINING = timedelta(minutes=10)
_EVER = timedelta(days=3650)
_MAX_BYTES = 1 << 30


class LostError(MagnitudeError):
    pass


def check_started() -> None:
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    if missing := [name for name in names if not os.environ.get(name)]:
        raise OptionError(
            f"--devices torchrun must be started by torchrun: {missing[0]} is not set"
        )


@cache
def join() -> tuple[int, int]:
    """This process's rank and the number of ranks, once all have arrived."""
    check_started()
    try:
        from torch import distributed
    except ImportError:
        raise UnsupportedError(
            'several machines need PyTorch: install Magnitude with the extra "distributed"'
        ) from None
    notice(f"Waiting for all {os.environ['WORLD_SIZE']} machines.")
    try:
        distributed.init_process_group("gloo", timeout=_JOINING)
    except (RuntimeError, ValueError) as error:
        raise MagnitudeError(f"the machines could not meet: {_reason(error)}") from error
    return distributed.get_rank(), distributed.get_world_size()


class RankLink:
    """A connection to one rank, for one thread at a time. Once it has failed, it always fails."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.lost: str | None = None

    def send(self, message: Message, data: Bytes = NOTHING) -> None:
        text = np.frombuffer(bytearray(json.dumps(message).encode()), np.uint8)
        self._move("isend", np.array([len(text), len(data)], "<i8").view(np.uint8))
        self._move("isend", np.concatenate([text, data]))

    def receive(self, patient: bool = False) -> tuple[Message, Bytes]:
        sizes = self._move("irecv", np.empty(16, np.uint8), patient).view("<i8").tolist()
        if sizes[0] < 1 or sizes[1] < 0 or sum(sizes) > _MAX_BYTES:
            self._lose("it announced a message of an impossible size")
        whole = self._move("irecv", np.empty(sum(sizes), np.uint8))
        with self.reading():
            return {**json.loads(whole[: sizes[0]].tobytes())}, whole[sizes[0] :].copy()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps code that takes a message apart, and gives the link up if that fails."""
        try:
            yield
        except (LookupError, TypeError, ValueError, RecursionError):
            self._lose("it sent a malformed message")

    def give_up(self, reason: str) -> None:
        self.lost = self.lost or (
            f"machine {self.rank} was lost, as {reason}: start all machines again"
        )

    def _move(self, verb: str, data: Bytes, patient: bool = False) -> Bytes:
        import torch

        if self.lost:
            raise LostError(self.lost)
        try:
            work = getattr(torch.distributed, verb)(torch.from_numpy(data), self.rank)
            work.wait(_EVER if patient else timedelta(seconds=SILENCE_SECONDS))
        except RuntimeError as error:
            silent = "Timed out" in str(error)
            self._lose(f"it was silent for {SILENCE_SECONDS:g} s" if silent else "it disconnected")
        return data

    def _lose(self, reason: str) -> NoReturn:
        self.give_up(reason)
        raise LostError(self.lost) from None


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
