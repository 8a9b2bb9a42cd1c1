"""What the page asks for every second. It reads only what is at hand, and waits for nothing."""

import time
from typing import Any

from attrs import asdict

from magnitude.loader.memory_estimate import MemoryEstimate
from magnitude.server.dashboard.machine import Machine
from magnitude.server.dashboard.pulls import Pulls
from magnitude.server.models.served import ServedModel
from magnitude.server.state import ServerState


def status(state: ServerState, pulls: Pulls, machine: Machine) -> dict[str, Any]:
    pool, open = state.pool, state.traffic.open()
    resident, arriving = (pool.resident, pool.arriving) if pool else ({}, {})
    return {
        "time": time.monotonic(),
        "health": state.health,
        "busy": state.busy,
        "throttle": state.controls.throttle.describe(),
        "budget_bytes": pool.budget if pool else None,
        "loaded": [_loaded(survey, served) for survey, served in resident.items()],
        "loading": [{"name": s.name, "progress": asdict(p)} for s, p in arriving.items()],
        "measuring": asdict(machine.progress) if machine.progress else None,
        "pulls": [asdict(pull) for pull in pulls.by_name.values()],
        "open": [asdict(figures) for figures in open],
        "recent": [asdict(figures) for figures in state.traffic.recent],
        "totals": state.traffic.totals(open),
    }


def _loaded(survey: MemoryEstimate, served: ServedModel) -> dict[str, Any]:
    stats = served.core.stats()
    return {
        "name": survey.name,
        "context": survey.context,
        "settings": dict(served.model.settings),
        "fixed_bytes": survey.fixed_bytes,
        "state_bytes": stats.state_bytes,
        "disk_bytes": stats.disk_bytes,
    }
