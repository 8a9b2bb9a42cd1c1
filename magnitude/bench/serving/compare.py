"""Runs every workload on every server, the servers taking turns. The results' fields are the names
that `--json` gives."""

import datetime
import hashlib
import platform
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import product
from statistics import median
from typing import Any, Self

import psutil
from attrs import asdict, evolve, frozen

from magnitude.bench.serving.client import Client
from magnitude.bench.serving.servers import OFF, ON, UNSTATED, BenchServer, named_server, own_server
from magnitude.bench.serving.workloads import WORKLOADS, Figures, Sizes, Workloads
from magnitude.catalog.resolve import open_checkpoint
from magnitude.errors import CheckpointError, OptionError
from magnitude.loader.options import EngineOptions
from magnitude.utils.log import progress

_GREETING = [{"role": "user", "content": "Count from one to twenty."}]
_SECRET = re.compile(r"key|secret|password|credential|auth|token\b|://.*@", re.IGNORECASE)


@frozen
class Spread:
    median: float
    low: float
    high: float
    samples: Sequence[float | None]
    """A sample for each round, so that servers can be compared within a round."""

    @classmethod
    def of(cls, samples: Sequence[float | None]) -> Self | None:
        known = [sample for sample in samples if sample is not None]
        return cls(median(known), min(known), max(known), samples) if known else None


@frozen(kw_only=True)
class ServerInfo:
    label: str
    name: str
    speculation: str
    version: str | None
    settings: Mapping[str, str | int]


@frozen(kw_only=True)
class Measured:
    task: str
    context: int
    server: str
    """The server's label."""
    figures: Mapping[str, Spread | None]


@frozen(kw_only=True)
class Comparison:
    model: str
    date: str
    computer: Mapping[str, Any]
    settings: Mapping[str, Any]
    servers: Sequence[ServerInfo]
    results: Sequence[Measured]


@frozen(kw_only=True)
class ComparisonSettings:
    tasks: Sequence[str]
    contexts: Sequence[int]
    rounds: int
    sizes: Sizes
    speculation: Sequence[str]
    """How Magnitude runs: a server for each."""


def compare(
    model: str,
    options: EngineOptions,
    text: str,
    against: Sequence[str],
    plan: ComparisonSettings,
) -> Comparison:
    others = list(map(named_server, against))
    _check(plan, others)
    checkpoint = open_checkpoint(model)
    if not (tokenizer := checkpoint.load_tokenizer()):
        raise CheckpointError(f"{checkpoint.name} has no tokenizer, so it cannot chat")
    workloads = Workloads(text, tokenizer, plan.sizes, plan.contexts[-1])
    with ExitStack() as running:
        # The others come first, so that a wrong address fails before a model loads.
        clients = [running.enter_context(closing(Client(server))) for server in others]
        infos = {client: _warmed_up(client) for client in clients}
        drafts = {OFF: "none", ON: "auto" if options.draft == "none" else options.draft}
        for mode in plan.speculation:
            server = running.enter_context(own_server(model, evolve(options, draft=drafts[mode])))
            client = running.enter_context(closing(Client(server)))
            infos[client] = _warmed_up(client)
        clients = sorted(infos, key=_place)
        results = _rounds(clients, workloads, plan)
    return Comparison(
        model=checkpoint.name,
        date=datetime.date.today().isoformat(),
        computer={
            "system": platform.platform(),
            "cores": psutil.cpu_count(logical=False),
            "memory_bytes": psutil.virtual_memory().total,
        },
        settings={
            "rounds": plan.rounds,
            **asdict(plan.sizes),
            "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        },
        servers=[infos[client] for client in clients],
        results=results,
    )


def _check(plan: ComparisonSettings, others: Sequence[BenchServer]) -> None:
    if not plan.tasks or not set(plan.tasks) <= set(WORKLOADS):
        raise OptionError(f"--tasks must be some of {', '.join(WORKLOADS)}")
    if not plan.speculation or not set(plan.speculation) <= {ON, OFF}:
        raise OptionError("--speculation must be off, on or off,on")
    if plan.sizes.generate < 1:
        raise OptionError("--generate must be at least 1 with --text")
    own = (f"Magnitude, speculation {mode}" for mode in plan.speculation)
    ((label, count),) = Counter([*own, *(server.label for server in others)]).most_common(1)
    if count > 1:
        raise OptionError(f"two servers are called {label}: add ,name=NAME to --against")


def _place(client: Client) -> tuple[int, bool]:
    server = client.server
    return (OFF, ON, UNSTATED).index(server.speculation), server.version is None


def _warmed_up(client: Client) -> ServerInfo:
    server, reply = client.server, client.chat(_GREETING, 0, 32, 0)
    return ServerInfo(
        label=server.label,
        name=server.name,
        speculation=server.speculation,
        version=server.version or client.version() or reply.fingerprint,
        settings=server.settings or _settings(server),
    )


def _settings(server: BenchServer) -> dict[str, str | int]:
    """The result is meant to be published, so whatever looks like a secret is left out."""
    settings: dict[str, str | int] = {"model": server.remote.model, "url": server.remote.url}
    with suppress(psutil.Error):
        if words := server.process and server.process.cmdline():
            befores = ["", *words]
            settings["command"] = " ".join(
                "..."
                if _SECRET.search(word) or _SECRET.search(before) or before == "-hft"
                else word
                for before, word in zip(befores, words, strict=False)
            )
    return settings


def _rounds(
    clients: Sequence[Client], workloads: Workloads, plan: ComparisonSettings
) -> list[Measured]:
    """A computer's speed drifts, so the servers run each workload back to back, and the order
    turns round each time."""
    runs: dict[tuple[str, int, Client], list[Figures]] = defaultdict(list)
    cases = list(product(plan.tasks, plan.contexts))
    for turn in range(plan.rounds):
        with progress(f"Round {turn + 1} of {plan.rounds}", len(cases) * len(clients)) as step:
            for task, context in cases:
                run = WORKLOADS[task](workloads, context)
                for client in reversed(clients) if turn % 2 else clients:
                    runs[task, context, client].append(run(client))
                    step(1)
    return [
        Measured(
            task=task,
            context=context,
            server=client.server.label,
            figures={name: Spread.of([each[name] for each in rounds]) for name in rounds[0]},
        )
        for (task, context, client), rounds in runs.items()
    ]
