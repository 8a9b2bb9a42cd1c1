"""Answers one request, streamed or whole, in the words of any protocol's `Reply`."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from magnitude.chat.conversation import Part
from magnitude.errors import MagnitudeError, RequestError
from magnitude.server.controls.remotes import Remote
from magnitude.server.generation.outputs import Generation
from magnitude.server.generation.reply import Output, Reply, to_json
from magnitude.server.generation.tool_loop import Rounds
from magnitude.server.http.errors import report_bug
from magnitude.server.http.sse import EventStream
from magnitude.server.models.served import ChatRequest, ServedModel, TextRequest
from magnitude.server.monitoring.access_log import record_of
from magnitude.server.monitoring.traffic import Exchange
from magnitude.server.state import ServerState


def json_response(value: object) -> Response:
    return Response(to_json(value), media_type="application/json")


class Delivery:
    def __init__(
        self, state: ServerState, request: ChatRequest | TextRequest, reply: Reply
    ) -> None:
        self._state = state
        self._request = request
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.tally = self._reply.tally
        client = Headers(scope=scope).get("user-agent", "")
        with self._state.traffic.following(record, client) as exchange:
            if self._reply.streamed:
                record.error = await self._stream(exchange, receive, send)
            else:
                await self._state.attend(self._generate(exchange, None), receive)
                # With log-probabilities this can be megabytes of work.
                response = await asyncio.to_thread(lambda: json_response(self._reply.whole()))
                await response(scope, receive, send)

    async def _stream(
        self, exchange: Exchange, receive: Receive, send: Send
    ) -> MagnitudeError | None:
        """Returns the error that ended the stream, or raises one that can still have a status."""
        reply, failure = self._reply, None
        with closing(EventStream(send, reply.opening, reply.heartbeat)) as stream:
            try:
                await self._state.attend(self._generate(exchange, stream), receive)
                stream.write(reply.closing())
            except Exception as error:
                failure = error if isinstance(error, MagnitudeError) else report_bug(error)
                if not (stream.opened or reply.needs_stream(failure)):
                    raise failure from None
                stream.open()
                stream.write(reply.failure(failure))
            await stream.end()
        return failure

    async def _generate(self, exchange: Exchange, stream: EventStream | None) -> None:
        state, reply = self._state, self._reply
        if remote := state.remote(reply.asked_model):
            await self._ask(remote, stream)
            return
        survey = await state.find(reply.asked_model)
        reply.tally.model = survey.name
        with state.catching_up.standing_aside(self._request, survey.name):
            async with state.lease(survey) as served:
                reply.token_bytes = served.token_bytes
                with closing(Generation(served, reply.tally, reply.streamed)) as generation:
                    exchange.generation = generation
                    await self._compute(served, generation, stream)

    async def _compute(
        self, served: ServedModel, generation: Generation, stream: EventStream | None
    ) -> None:
        request, preparers = self._request, self._state.preparers
        await asyncio.get_running_loop().run_in_executor(preparers, generation.submit, request)
        if stream:
            stream.open()  # The engine took the work, so no refusal is left to come.
        if isinstance(request, TextRequest) or not served.inline_tools(request.conversation):
            await self._pass_on(generation, generation.take, stream)
            return
        rounds = Rounds(served, request, generation, self._reply.tally)
        await self._pass_on(generation, rounds.take, stream)
        while await rounds.resume(preparers):
            await self._pass_on(generation, rounds.take, stream)

    async def _pass_on(
        self,
        generation: Generation,
        take: Callable[[], Iterator[tuple[int, Output]]],
        stream: EventStream | None,
    ) -> None:
        """Until every sequence has ended."""
        reply, more = self._reply, True
        while more:
            more = await generation.wait()
            if stream and generation.checks:
                taken: list[tuple[int, Output]] = []
                try:
                    await asyncio.to_thread(taken.extend, take())
                finally:  # What came before an error is still sent.
                    stream.write("".join(reply.add(*new) for new in taken))
            elif stream:
                for choice, output in take():
                    stream.write(reply.add(choice, output))
        if not stream:
            await asyncio.to_thread(lambda: [reply.add(*new) for new in take()])

    async def _ask(self, remote: Remote, stream: EventStream | None) -> None:
        from magnitude.server.remote.asking import asking  # Its HTTP client is slow to import.

        request, reply = self._request, self._reply
        if isinstance(request, TextRequest):
            raise RequestError("a remote model answers only conversations", "model")
        first_choice: list[Part] = []
        async with asking(remote, request, reply.tally) as outputs:
            if stream:
                stream.open()
            async for choice, output in outputs:
                first_choice += () if choice else output.parts
                events = reply.add(choice, output)
                if stream:
                    stream.write(events)
        self._state.catching_up.add(request.conversation, first_choice)
