"""The table of routes."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router, request_response
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline import __version__
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError
from trunkline.router.fleet.pool_store import PoolStore
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http import openapi
from trunkline.router.http.access import Access, Guard
from trunkline.router.http.admin.control import AbortFields, ControlRoutes
from trunkline.router.http.admin.info import InfoRoutes
from trunkline.router.http.admin.loads import LoadRoutes
from trunkline.router.http.admin.loras import LoadLoraFields, LoraRoutes, UnloadLoraFields
from trunkline.router.http.admin.monitoring import MonitoringRoutes
from trunkline.router.http.admin.profiles import ProfileFields, ProfileRoutes
from trunkline.router.http.admin.rollouts import rollout_routes
from trunkline.router.http.admin.selection import ModelFields
from trunkline.router.http.admin.sessions import CloseSessionFields, OpenSessionFields, SessionRoutes
from trunkline.router.http.admin.tokens import (
    COUNT_TOKENS_FIELDS,
    INPUT_TOKENS_FIELDS,
    TOKENIZE_FIELDS,
    DetokenizeFields,
    TokenRoutes,
)
from trunkline.router.http.admin.traffic import TrafficFields, TrafficRoutes
from trunkline.router.http.admin.trainer_port import TrainerRoutes, WorkerFields
from trunkline.router.http.api.anthropic.messages import AnthropicDialect
from trunkline.router.http.api.native.generate import NativeDialect
from trunkline.router.http.api.native.score import ScoreDialect
from trunkline.router.http.api.native.trainer import TrainerDialect
from trunkline.router.http.api.openai.chat import ChatDialect
from trunkline.router.http.api.openai.completions import CompletionsDialect
from trunkline.router.http.api.openai.responses.routes import ResponsesDialect
from trunkline.router.http.api.openai.responses.store import ResponseStore
from trunkline.router.http.declarations import Fields
from trunkline.router.http.fields import show
from trunkline.router.http.generate import Dialect, GenerationEndpoint, json_response, openai_refusal
from trunkline.router.http.origins import OriginPolicy
from trunkline.router.http.status.routes import StatusRoutes
from trunkline.router.lora.coordinator import LoraCoordinator
from trunkline.router.requests.manager import RequestManager
from trunkline.router.telemetry.record import current_record

Handler = Callable[[Request], Awaitable[Response]]
Groups = tuple[type[Fields], ...]


def build_apps(
    fleet: Fleet,
    manager: RequestManager,
    monitoring: MonitoringRoutes,
    status: StatusRoutes,
    pool_store: PoolStore,
    lora_coordinator: LoraCoordinator,
    stored_responses: ResponseStore,
    settings: Settings,
) -> list[ASGIApp]:
    """The app of the main port, and that of the trainer port if there is one."""
    control, info, loads = ControlRoutes(fleet, manager), InfoRoutes(fleet, settings), LoadRoutes(fleet)
    responses = ResponsesDialect(settings, stored_responses)
    tokens, profiles = TokenRoutes(fleet, stored_responses, manager.images), ProfileRoutes(fleet)
    sessions, traffic = SessionRoutes(fleet, manager.sessions, settings), TrafficRoutes(fleet, pool_store)
    loras = LoraRoutes(fleet, lora_coordinator)
    apps: list[tuple[openapi.Operation, ASGIApp]] = []

    def generate(path: str, dialect: Dialect, summary: str, methods: str = "POST") -> None:
        endpoint = GenerationEndpoint(dialect, fleet, manager, settings)
        apps.append((openapi.Operation(path, methods, Access.CLIENT, summary, dialect.fields), endpoint))

    def add(
        methods: str, paths: str, handler: Handler, summary: str, body: Groups = (), access: Access = Access.CLIENT
    ) -> None:
        apps.append((openapi.Operation(paths, methods, access, summary, body), _app(handler)))

    async def describe(request: Request) -> Response:
        return json_response(openapi.document(operation for operation, _ in apps))

    get, post, get_or_post = (partial(add, methods) for methods in ("GET", "POST", "GET POST"))
    generate("/generate", NativeDialect(settings), "SGLang's native route", "POST PUT")
    generate("/v1/completions", CompletionsDialect(settings), "OpenAI's completions")
    generate("/v1/chat/completions", ChatDialect(settings), "OpenAI's chat")
    generate("/v1/responses", responses, "OpenAI's responses")
    post("/v1/responses/input_tokens", tokens.input_tokens, "The length of a response's prompt", INPUT_TOKENS_FIELDS)
    get("/v1/responses/{name}", responses.get, "A stored response")
    add("DELETE", "/v1/responses/{name}", responses.delete, "Delete a stored response")
    generate("/v1/messages", AnthropicDialect(settings), "Anthropic's messages")
    post("/v1/messages/count_tokens", tokens.count_tokens, "The length of a message's prompt", COUNT_TOKENS_FIELDS)
    generate("/v1/score", ScoreDialect(settings), "The probabilities of given next tokens")
    post("/tokenize /v1/tokenize", tokens.tokenize, "Texts or messages to token ids", TOKENIZE_FIELDS)
    post("/detokenize /v1/detokenize", tokens.detokenize, "Token ids to text", (DetokenizeFields,))
    post("/open_session", sessions.open, "Open a session", (OpenSessionFields,))
    post("/close_session", sessions.close, "Close a session", (CloseSessionFields,))
    post("/abort_request", control.abort_request, "End one request, or all", (AbortFields,), Access.OPERATOR)
    get_or_post("/flush_cache", control.flush_cache, "Empty the prefix cache within ?timeout=", access=Access.OPERATOR)
    get_or_post("/start_profile", profiles.start, "Start torch's profiler", (ProfileFields,), Access.ADMIN)
    get_or_post("/stop_profile", profiles.stop, "Stop the profiler and write its traces", (ModelFields,), Access.ADMIN)
    for route in rollout_routes(fleet):
        post(*route, Access.ADMIN)
    post("/set_traffic", traffic.set, "Hold versions at shares of the requests", (TrafficFields,), Access.ADMIN)
    post("/load_lora_adapter /v1/load_lora_adapter", loras.load, "Load an adapter", (LoadLoraFields,), Access.ADMIN)
    post("/unload_lora_adapter /v1/unload_lora_adapter", loras.unload, "Unload one", (UnloadLoraFields,), Access.ADMIN)
    get("/v1/models", info.models, "List the models")
    get("/v1/models/{name:path}", info.model, "A model, by its name")
    get("/model_info /get_model_info", info.model_info, "The model and its parsers")
    get("/server_info /get_server_info", info.server_info, "The resolved flags and the state of each engine")
    get("/get_weight_version /weight_version", info.weight_version, "The version of the weights")
    get("/fleet", monitoring.fleet, "The members of the fleet")
    get("/v1/loads", loads.loads, "The load of each scheduler")
    get("/get_load", loads.get_load, "The same, in SGLang's older shape")
    get("/status/data", status.data, "What the status page shows")
    get("/status/experts", status.experts, "The tokens by layer and expert of ?worker=")
    get("/status /status/{name}", status.file, "The status page and its files", access=Access.STATIC)
    get("/version", _version, "The version of trunkline")
    get("/openapi.json", describe, "This document")
    get("/ready /ping", control.ready, "Whether the server accepts requests", access=Access.OPEN)
    get("/health /health_generate", control.health, "Whether an engine generates tokens", access=Access.OPEN)
    metrics = monitoring.metrics if settings.enable_metrics else _no_metrics
    get("/metrics", metrics, "Prometheus metrics", access=Access.OPEN)

    main = OriginPolicy(settings).with_cors(_routed(apps, settings))
    if not settings.trainer_port:
        return [main]

    # The trainer port has these routes first, and then the main port's. No web page may call it.
    trainer, shared = TrainerRoutes(fleet, info, loads), len(apps)
    generate("/generate", TrainerDialect(settings), "SGLang's native route, as slime expects it", "POST PUT")
    get("/server_info /get_server_info", trainer.server_info, "The fleet as one engine")
    get("/v1/loads", trainer.loads, "The load of each scheduler, read just now")
    get("/workers", trainer.workers, "The fleet as the one worker of an SGLang router")
    post("/workers", trainer.register, "Accept the fleet as that worker", (WorkerFields,))
    keyless = [
        (each._replace(access=Access.OPERATOR) if each.access is Access.ADMIN else each, app) for each, app in apps
    ]
    del apps[shared:]  # /openapi.json describes the main port.
    unkeyed = replace(settings, api_key=None, admin_api_key=None, allowed_origins=None, host=settings.trainer_host)
    return [main, _routed(keyless[shared:] + keyless[:shared], unkeyed)]


def _routed(apps: list[tuple[openapi.Operation, ASGIApp]], settings: Settings) -> ASGIApp:
    routes = [
        _RecordedRoute(path, Guard(app, operation.access, settings), methods=operation.methods.split())
        for operation, app in apps
        for path in operation.paths.split()
    ]
    router = Router(routes, default=_not_found)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        await (Response(status_code=204) if scope["method"] == "OPTIONS" else router)(scope, receive, send)

    return serve


class _RecordedRoute(Route):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_record().route = self.path_format
        await super().handle(scope, receive, send)


def _app(handler: Handler) -> ASGIApp:
    async def endpoint(request: Request) -> Response:
        try:
            return await handler(request)
        except RequestError as error:
            current_record().note_error(error)
            return openai_refusal(error)
        except ClientDisconnect:
            return Response(status_code=400)

    return request_response(endpoint)


async def _version(request: Request) -> Response:
    return json_response({"version": __version__})


async def _no_metrics(request: Request) -> Response:
    raise RequestError("/metrics needs a router started with --enable-metrics", 404)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    await openai_refusal(RequestError(f"there is no route {show(scope['path'])}", 404))(scope, receive, send)
