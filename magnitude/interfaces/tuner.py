"""What backends offer for tuning, and what a tuner plugin contributes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from attrs import frozen

from magnitude.weights.formats import Floats

Choice = Mapping[str, int]
MAIN_WORKLOADS = "decode", "prefill"
"""One user's speed depends on these, so they are tuned first."""


class Trial(Protocol):
    """One candidate of a kernel, compiled and ready to run on fixed inputs."""

    def seconds(self) -> float:
        """Run once. Returns the time that one step of the whole model would spend in the kernel."""

    def result(self) -> Floats:
        """What the last run computed."""


@frozen(kw_only=True, eq=False)
class Tunable:
    name: str
    key: str
    """The key changes with the device, the driver or compiler, the kernel's source and its
    shapes."""
    workload: str
    """The kind of step that uses it, such as `decode`. Times compare only within one workload."""
    parameters: Mapping[str, Sequence[int]]
    """The values to try for each parameter. The first is the default."""
    tolerance: float
    """The relative difference from the default's result that rounding can explain."""
    bench: Callable[[], AbstractContextManager[Callable[[Choice], Trial]]]
    """Sets up the inputs, and yields a function that compiles a candidate."""
    compile: Callable[[Choice], Hashable] = lambda choice: None
    """Does the slow part of compiling a candidate ahead, on any thread and without a bench.
    Candidates that give the same result, other than None, are the same code."""
    compilers: int = 1
    """How many threads may `compile` at once."""
    timed_on_cpu: bool = False
    """Whether compiling would disturb a trial's time."""
    release: Callable[[], None] = lambda: None
    """Frees any memory that is kept from one bench for the next."""
    share: float = 1.0
    """Its part of the time of its workload's kernels, which is measured before a tuner gets it."""

    @property
    def default(self) -> Choice:
        return {name: values[0] for name, values in self.parameters.items()}


@frozen(kw_only=True)
class Tuned:
    name: str
    key: str
    choice: Choice
    default_seconds: float
    tuned_seconds: float
    tried: int
    rejected: int
    """Candidates whose results were wrong."""
    swept: bool = True
    """Whether every value of every parameter was tried."""
    finished: bool = True
    """Whether more time would find nothing more. Otherwise an idle server goes on."""


@frozen(kw_only=True)
class Tuner:
    name: str
    search: Callable[[Sequence[Tunable], float, Callable[[], None]], Sequence[Tuned]]
    """(kernels, seconds allowed, a function to call after each trial) -> the kernels it reached."""
    priority: int = 0
    """The tuner with the highest is used."""
