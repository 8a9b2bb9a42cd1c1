"""Keeps asking throttle policies for their limits."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

from magnitude.engine.throttle import Throttle
from magnitude.utils.log import notice

ASK_SECONDS = 0.25


def ask(policy: Callable[[], float]) -> float:
    share = policy()
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1:
        raise ValueError(f"a share must be a number from 0 to 1, not {share!r}")
    return float(share)


@contextmanager
def running_policies(
    throttle: Throttle, policies: Mapping[str, Callable[[], float]]
) -> Iterator[None]:
    """Asks each policy on its own thread, so that one that hangs blocks no other, nor the exit."""
    ended = threading.Event()

    def follow(name: str) -> None:
        failing = False
        while not ended.is_set():
            try:
                throttle.limit(name, ask(policies[name]))
                failing = False
            except Exception as error:
                if not failing:
                    notice(f"The throttle policy {name} failed, so its last limit stays: {error!r}")
                failing = True
            ended.wait(ASK_SECONDS)

    for name in policies:
        threading.Thread(target=follow, args=[name], name="magnitude-policy", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
