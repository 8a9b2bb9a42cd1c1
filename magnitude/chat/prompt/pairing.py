"""Works out which call each result answers, though ids may be missing, repeated or wrong."""

from collections import defaultdict, deque
from collections.abc import Sequence

from attrs import evolve

from magnitude.chat.conversation import Message, ToolCall


def pair(
    calls: Sequence[ToolCall], results: Sequence[Message]
) -> tuple[Sequence[ToolCall], list[Message]]:
    """The calls, with distinct ids, and the results in their order, each with its call's id.

    Most templates show no ids, so only its place tells which call a result answers.
    """
    waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        waiting[call.id].append(place)
    if len(waiting) < len(calls):
        calls = [evolve(call, id=f"call{place:05d}") for place, call in enumerate(calls)]

    def claim(result: Message) -> int | None:
        places = waiting.get(result.call_id)
        return None if not places else places.popleft() if len(places) > 1 else places[0]

    claimed = [claim(result) for result in results]
    unanswered = iter(sorted(set(range(len(calls))) - set(claimed)))
    places = [next(unanswered, len(calls) - 1) if place is None else place for place in claimed]
    ordered = sorted(zip(places, results, strict=True), key=lambda placed: placed[0])
    return calls, [evolve(result, call_id=calls[place].id) for place, result in ordered]
