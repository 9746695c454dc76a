"""Route declarations. `SecurityMiddleware` denies every route that `declare_route` did not create."""

import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from celltide.client import Client
from celltide.errors import UnknownArea
from celltide.namespace import Namespace
from celltide.privacy.disclosure import SuppressedError
from celltide.privacy.suppression import build_withheld_area_error
from celltide.web.access import InsufficientScopeError, Scope
from celltide.web.error_responses import OPENAPI_ERROR_RESPONSES, build_json_response

type SuppressionFunction = Callable[[Namespace, Any], Any]


@dataclass(frozen=True)
class RequestContext:
    """A handler's first argument. ``client`` is unsuppressed, and reads for ``scope``, the caller's."""

    client: Client
    scope: Scope
    request: Request


class DeclaredRoute(APIRoute):
    """A route whose endpoint enforces ``required_scope`` and applies ``suppress``."""

    required_scope: Scope
    suppress: SuppressionFunction | None
    query_names: list[str]

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Reject a query parameter that is not among ``query_names``, which FastAPI would ignore."""
        handle_request = super().get_route_handler()

        async def handle_checked_request(request: Request) -> Response:
            for name in request.query_params:
                if name not in self.query_names:
                    known_names = ", ".join(self.query_names) or "none"
                    raise HTTPException(
                        422, f"Unknown query parameter {name[:50]!r}. This route takes {known_names}"
                    )
            return await handle_request(request)

        return handle_checked_request


def declare_route(
    method: Literal["GET", "POST"],
    path: str,
    *,
    scope: Scope,
    suppress: SuppressionFunction | None,
    render: Callable[[Any], Response] = build_json_response,
    read_cache: Callable[[RequestContext], Response | None] | None = None,
    **options: Any,
) -> Callable[[Callable[..., Any]], DeclaredRoute]:
    """Turn a handler into the route for ``method`` and ``/v1`` + ``path``.

    The handler takes a `RequestContext` and then FastAPI parameters, and returns an unsuppressed answer.
    Its name is ``VERB_NOUN``, and the noun names the OpenAPI operation.

    Args:
        scope: The least scope that may call the route.
        suppress: Applied to the answer for aggregate callers. None for the subscriber scope, and only there.
        render: Turns the answer, once suppressed, into the response.
        read_cache: Runs on the event loop before the handler. Returns a response that needs no suppression
            in the caller's scope, or None to run the handler.
        options: Passed to FastAPI's ``APIRoute``, such as ``response_model``.
    """
    if scope != ("subscriber" if suppress is None else "aggregate"):
        raise ValueError(
            f"Route {path}: scope={scope!r} does not match suppress={suppress!r}. The aggregate scope needs"
            " a suppression function, and the subscriber scope takes None."
        )

    def build_route(handler: Callable[..., Any]) -> DeclaredRoute:
        def build_response(context: RequestContext, arguments: dict[str, Any]) -> Response:
            if context.scope == "subscriber":
                return render(handler(context, **arguments))
            if suppress is None:
                raise InsufficientScopeError(
                    "This token reads aggregates only. Subscribers need a subscriber token."
                )
            # One consistent read, so that the answer is suppressed by the counts of its own refresh.
            try:
                answer = context.client.reader.read_consistently(
                    lambda snapshot: suppress(snapshot.namespace, handler(context, **arguments))
                )
            except (UnknownArea, SuppressedError) as error:
                request = context.request
                area = error.area if isinstance(error, UnknownArea) else request.path_params.get("area")
                if area is None:
                    raise
                namespace = context.client.reader.read_snapshot().namespace
                raise build_withheld_area_error(
                    namespace, area, "geography" in request.query_params
                ) from None
            return render(answer)

        async def handle_request(request: Request, **arguments: Any) -> Response:
            caller_scope = request.scope["principal"].scope
            context = RequestContext(request.app.state.clients[caller_scope], caller_scope, request)
            is_permitted = context.scope in (scope, "subscriber")
            if read_cache and is_permitted and (response := read_cache(context)):
                return response
            return await run_in_threadpool(build_response, context, arguments)

        _, *parameters = inspect.signature(handler).parameters.values()
        request_parameter = inspect.Parameter(
            "request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request
        )
        handle_request.__signature__ = inspect.Signature([request_parameter, *parameters])  # type: ignore[attr-defined]
        route = DeclaredRoute(
            f"/v1{path}",
            handle_request,
            methods=[method],
            name=handler.__name__.partition("_")[2],
            tags=[handler.__module__.rpartition(".")[2].capitalize()],
            description=inspect.getdoc(handler),
            responses=OPENAPI_ERROR_RESPONSES | options.pop("responses", {}),
            **options,
        )
        route.query_names = [parameter.alias for parameter in route.dependant.query_params]
        # A handler that reads parameters from the request lists them only in `openapi_extra`.
        documented_parameters = (route.openapi_extra or {}).get("parameters", [])
        route.query_names += [entry["name"] for entry in documented_parameters if entry["in"] == "query"]
        route.required_scope, route.suppress = scope, suppress
        return route

    return build_route
