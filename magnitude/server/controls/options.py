"""The controls that the options of `magnitude serve` ask for."""

from collections.abc import Callable, Mapping, Sequence

from attrs import field, frozen

from magnitude.chat.conversation import DEFAULT_BUDGET
from magnitude.engine.throttle import Throttle
from magnitude.errors import MagnitudeError, OptionError
from magnitude.interfaces.controls import InlineTool, LogitsProcessor, ThrottlePolicy
from magnitude.interfaces.registry import installed
from magnitude.server.controls.remotes import Remote, read_remotes
from magnitude.server.controls.temperature import Sensors, Thermostat
from magnitude.utils.log import log


@frozen(kw_only=True)
class Controls:
    throttle: Throttle = field(factory=Throttle)
    policies: Mapping[str, Callable[[], float]] = field(factory=dict)
    processors: Sequence[LogitsProcessor] = ()
    tools: Sequence[InlineTool] = ()
    remotes: Mapping[str, Remote] = field(factory=dict)
    """The remote models, by the name that a request gives."""
    reasoning_budget: int = DEFAULT_BUDGET


def choose_controls(
    level: float, max_temp: float | None, enabled: Sequence[str], remotes: Sequence[str]
) -> Controls:
    throttle = Throttle(level)
    offered = installed().controls if enabled else []
    for name in enabled:
        if all(control.name != name for control in offered):
            names = ", ".join(sorted({control.name for control in offered})) or "none"
            raise OptionError(
                f"no plugin has a throttle policy, logits processor or inline tool called {name!r} "
                f"(installed: {names})"
            )
    chosen = [c for name in dict.fromkeys(enabled) for c in offered if c.name == name]
    policies = {c.name: _started(c) for c in chosen if isinstance(c, ThrottlePolicy)}
    if max_temp is not None:
        thermostat = Thermostat(max_temp, Sensors(installed().backends.values()).read)
        log.info("The hottest sensor reads %.0f °C.", thermostat.degrees)
        policies["--max-temp"] = thermostat
    return Controls(
        throttle=throttle,
        policies=policies,
        processors=[c for c in chosen if isinstance(c, LogitsProcessor)],
        tools=[c for c in chosen if isinstance(c, InlineTool)],
        remotes=read_remotes(remotes),
    )


def _started(policy: ThrottlePolicy) -> Callable[[], float]:
    try:
        return policy.start()
    except Exception as error:
        cause = str(error) if isinstance(error, MagnitudeError) else repr(error)
        raise OptionError(f"the throttle policy {policy.name} cannot start: {cause}") from error
