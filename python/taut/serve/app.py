"""The routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import taut
from taut.serve.access import AuthMiddleware, get_api_key
from taut.serve.api import chat, completions, messages, responses, tokens
from taut.serve.api.response_store import ResponseStore
from taut.serve.api.writer import ApiContext, Json, ResponseWriter
from taut.serve.chat_page import add_chat_page
from taut.serve.config import ServerConfig
from taut.serve.errors import ApiError
from taut.serve.generation_response import GenerationResponse
from taut.serve.intake import BodyHandler, Intake
from taut.serve.metrics import Metrics
from taut.serve.preprocessor import PreparedRequest, RequestPreprocessor
from taut.serve.request_log import RequestLogMiddleware
from taut.serve.scheduler import Scheduler

GENERATION_ROUTES: dict[str, Callable[[Json, ApiContext], tuple[PreparedRequest, ResponseWriter]]] = {
    "/v1/chat/completions": chat.prepare_request,
    "/v1/completions": completions.prepare_request,
    "/v1/responses": responses.prepare_request,
    "/v1/messages": messages.prepare_request,
}
TOKENIZER_ROUTES: dict[str, Callable[[Json, ApiContext], Json]] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": messages.count_tokens,
}


def create_app(model: taut.Model, config: ServerConfig) -> FastAPI:
    intake = Intake(model.max_sequences, config)
    metrics = Metrics(model, lambda: intake.in_flight_count)
    scheduler = Scheduler(model.max_sequences, metrics)
    preprocessor, store = RequestPreprocessor(model, config), ResponseStore()
    card = {"id": config.name, "object": "model", "created": int(time.time()), "owned_by": "taut"}
    card |= {"max_model_len": model.context, "takes_images": model.takes_images}

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    # The last is outermost. A browser's preflight request carries no key, so it is answered before authentication.
    app.add_middleware(AuthMiddleware, config.access)
    if origins := list(config.access.origins):
        app.add_middleware(CORSMiddleware, origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"])
    app.add_middleware(RequestLogMiddleware, metrics.record_status)
    add_chat_page(app)

    def bind_context(handler: Callable[[Json, ApiContext], Any]) -> BodyHandler[Any]:
        return lambda body, api_key: handler(body, ApiContext(config.name, preprocessor, store, api_key))

    def add_generation_route(path: str, prepare: BodyHandler[tuple[PreparedRequest, ResponseWriter]]) -> None:
        @app.post(path)
        async def generate() -> Response:
            return GenerationResponse(intake, scheduler, prepare)

    def add_tokenizer_route(path: str, handler: BodyHandler[Json]) -> None:
        @app.post(path)
        async def run_tokenizer(request: Request) -> Response:
            async with intake.admit(request) as admitted:
                return Response(to_json(await admitted.process(handler)), media_type="application/json")

    for path, prepare in GENERATION_ROUTES.items():
        add_generation_route(path, bind_context(prepare))
    for path, handler in TOKENIZER_ROUTES.items():
        add_tokenizer_route(path, bind_context(handler))

    @app.exception_handler(ApiError)
    async def report_api_error(request: Request, error: ApiError) -> Response:
        return error.to_response(request.scope)

    @app.exception_handler(ClientDisconnect)
    async def report_disconnect(request: Request, _: ClientDisconnect) -> Response:
        return ApiError("the client disconnected during its upload").to_response(request.scope)

    @app.exception_handler(HTTPException)
    async def report_http_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return ApiError(message, status=error.status_code, headers=error.headers).to_response(request.scope)

    @app.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        return Response(store.get(get_api_key(request.headers), response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Json:
        store.delete(get_api_key(request.headers), response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @app.get("/tokenizer_info")
    async def get_tokenizer_info() -> Json:
        return tokens.describe_tokenizer(preprocessor.encoder)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        if name != config.name:
            raise HTTPException(404, "No such model")
        return card

    @app.get("/health")
    async def get_health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
