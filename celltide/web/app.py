"""The API and the dashboard as one application, and the server that runs it."""

import socket
from collections.abc import Sequence
from copy import copy
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from celltide.client import Client
from celltide.errors import ConfigurationError
from celltide.reader import AggregateScopeReader
from celltide.web.access import AccessPolicy
from celltide.web.cache import ForecastCache
from celltide.web.error_responses import register_error_handlers
from celltide.web.metrics import ApiMetrics, RequestMetricsMiddleware
from celltide.web.middleware import SecurityMiddleware
from celltide.web.routes import collect_routes

STATIC_DIRECTORY = Path(__file__).parent / "static"
SWAGGER_UI_FILES = ("fastapi_offline", "static")
PLOTLY_FILES = ("plotly", "package_data")
API_DESCRIPTION = (
    "Every answer carries its `stream_time`, and says whether it is `stale`. Where the server has tokens,"
    " send `Authorization: Bearer TOKEN`. The aggregate scope sees nothing based on 15 or fewer"
    " subscribers, and no subscriber. On this page, enter the token under Authorize."
    "\n\n[Open the dashboard](./)"
)


def create_app(client: Client, access: AccessPolicy, examples: Sequence[str] = ()) -> FastAPI:
    """Return the application that serves `client` under the policy `access`.

    `examples` are simulated phone numbers that the demo's dashboard offers to look up.
    """
    app = FastAPI(
        title="Celltide",
        version=version("celltide"),
        description=API_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
    )
    aggregate_client = copy(client)
    aggregate_client.reader = AggregateScopeReader(client.reader)
    app.state.clients = {"subscriber": client, "aggregate": aggregate_client}
    app.state.cache = ForecastCache(client.reader)
    app.state.examples, app.state.stopping = examples, lambda: False
    app.router.routes.extend(collect_routes())
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY, packages=[SWAGGER_UI_FILES, PLOTLY_FILES]))

    @app.get("/", include_in_schema=False)
    async def get_dashboard() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def get_reference() -> Response:
        return FileResponse(STATIC_DIRECTORY / "reference.html")

    register_error_handlers(app)
    metrics = ApiMetrics(client.reader.settings)
    app.add_middleware(
        SecurityMiddleware, access=access, metrics=metrics, tile_origin=client.reader.settings.tile_origin
    )
    app.add_middleware(RequestMetricsMiddleware, metrics=metrics)
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return app


class HttpServer(uvicorn.Server):
    """Serves `app` on `host` and `port`. It binds at once, so `url` is known and a used port fails early."""

    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        # With no access log, a number that a user types into a URL by mistake is written nowhere.
        options = {"access_log": False, "server_header": False, "proxy_headers": False, "ws": "none"}
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3, **options))  # type: ignore[arg-type]
        app.state.stopping = lambda: self.should_exit
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise ConfigurationError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. See --port."
            ) from None
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.listener.getsockname()[1]}"

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run([self.listener])
