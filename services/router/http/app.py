"""The table of routes."""

from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.common.settings import Settings
from trunkline.router.dispatcher import Dispatcher
from trunkline.router.errors import RequestError
from trunkline.router.fleet import Fleet
from trunkline.router.http import openai
from trunkline.router.http.chat import ChatDialect
from trunkline.router.http.completions import CompletionsDialect
from trunkline.router.http.control import ControlRoutes
from trunkline.router.http.exchange import Dialect, GenerationEndpoint, with_retry_advice
from trunkline.router.http.fields import show
from trunkline.router.http.info import InfoRoutes
from trunkline.router.http.monitoring import MonitoringRoutes
from trunkline.router.http.native import NativeDialect
from trunkline.router.http.sessions import SessionRoutes

Handler = Callable[[Request], Awaitable[Response]]


def build_app(fleet: Fleet, dispatcher: Dispatcher, monitoring: MonitoringRoutes, settings: Settings) -> ASGIApp:
    control = ControlRoutes(fleet, dispatcher)
    info = InfoRoutes(fleet, settings)
    sessions = SessionRoutes(fleet, dispatcher.sessions, settings)

    def generation(path: str, dialect: Dialect, *methods: str) -> Route:
        return Route(path, GenerationEndpoint(dialect, fleet, dispatcher, settings), methods=methods)

    routes = [
        generation("/generate", NativeDialect(settings), "POST", "PUT"),
        generation("/v1/completions", CompletionsDialect(settings), "POST"),
        generation("/v1/chat/completions", ChatDialect(settings), "POST"),
        _route("/v1/models", info.models, "GET"),
        _route("/v1/models/{name:path}", info.model, "GET"),
        _route("/model_info", info.model_info, "GET"),
        _route("/get_model_info", info.model_info, "GET"),
        _route("/server_info", info.server_info, "GET"),
        _route("/get_server_info", info.server_info, "GET"),
        _route("/ready", control.ready, "GET"),
        _route("/health", control.health, "GET"),
        _route("/health_generate", control.health, "GET"),
        _route("/flush_cache", control.flush_cache, "GET", "POST"),
        _route("/abort_request", control.abort_request, "POST"),
        _route("/open_session", sessions.open, "POST"),
        _route("/close_session", sessions.close, "POST"),
        _route("/fleet", monitoring.fleet, "GET"),
        _route("/metrics", monitoring.metrics if settings.enable_metrics else _no_metrics, "GET"),
    ]
    return Router(routes, default=_not_found)


def _route(path: str, handler: Handler, *methods: str) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return await handler(request)
        except RequestError as error:
            return with_retry_advice(openai.refusal(error))
        except ClientDisconnect:
            return Response(status_code=400)

    return Route(path, endpoint, methods=methods)


async def _no_metrics(request: Request) -> Response:
    raise RequestError("/metrics needs a router started with --enable-metrics", 404)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    await openai.refusal(RequestError(f"there is no route {show(scope['path'])}", 404))(scope, receive, send)
