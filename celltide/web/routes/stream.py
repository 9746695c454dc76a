"""Server-sent events."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from itertools import count

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse

from celltide.client import Client
from celltide.errors import CelltideError, NoDataYet
from celltide.namespace import Namespace
from celltide.updates import POLL_INTERVAL_S, UpdatePoller
from celltide.web.error_responses import describe_error
from celltide.web.routes.activity import AreasQuery
from celltide.web.routing import RequestContext, declare_route

KEEP_ALIVE_POLLS = 60
# An event's id is the slot to resume from, then a serial number.
EVENT_ID_PATTERN = re.compile(r"([0-9]{1,12})-[0-9]+")


@dataclass(frozen=True)
class Subscription:
    client: Client
    areas: list[str]
    is_stopping: Callable[[], bool]
    resume_slot: int | None
    is_suppressed: bool = False


def suppress_subscription(namespace: Namespace, subscription: Subscription) -> Subscription:
    """Have every later event of ``subscription`` suppressed."""
    return replace(subscription, is_suppressed=True)


def _render_events(subscription: Subscription) -> Response:
    return StreamingResponse(
        _generate_events(subscription), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
    )


async def _generate_events(subscription: Subscription) -> AsyncIterator[bytes]:
    poller = UpdatePoller(
        subscription.client,
        subscription.areas,
        is_suppressed=subscription.is_suppressed,
        resume_slot=subscription.resume_slot,
    )
    poll_count, serial_numbers = 0, count(time.time_ns() // 1000)
    while not subscription.is_stopping():
        if poll_count % KEEP_ALIVE_POLLS == 0:
            yield b": open\n\n"
        try:
            previous_slot, updates = poller.origin_slot, await asyncio.to_thread(poller.poll)
            for index, (event, data) in enumerate(updates, 1):
                # Only a batch's last event advances the slot, so an interrupted batch is sent again.
                slot = poller.origin_slot if index == len(updates) or previous_slot is None else previous_slot
                event_id = f"{slot}-{next(serial_numbers)}"
                yield b"id: %b\nevent: %b\ndata: %b\n\n" % (
                    event_id.encode(),
                    event.encode(),
                    orjson.dumps(data),
                )
        except NoDataYet:
            pass
        except CelltideError as error:
            _, code, message = describe_error(error)
            yield b"event: error\ndata: %b\n\n" % orjson.dumps({"error": code, "message": message})
            return
        poll_count += 1
        await asyncio.sleep(POLL_INTERVAL_S)


@declare_route(
    "GET",
    "/stream",
    scope="aggregate",
    suppress=suppress_subscription,
    render=_render_events,
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def open_stream(context: RequestContext, area: AreasQuery) -> Subscription:
    """Server-sent events: `refresh` when there are new forecasts, `forecast` for each area asked for, and
    `alert` for each new alert. An `error` ends the stream. Reconnect with the last event's id in the header
    `Last-Event-ID` to receive the alerts that ended in between. Try it with `curl -N`.
    """
    if area:
        context.client.forecasts(area)  # an error is raised now, with its HTTP status
    id_match = EVENT_ID_PATTERN.fullmatch(context.request.headers.get("last-event-id", ""))
    resume_slot = int(id_match[1]) if id_match else None
    return Subscription(context.client, area, context.request.app.state.stopping, resume_slot)
