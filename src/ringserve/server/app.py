"""The ASGI app: the routes, and the checks in front of them."""

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from ringserve import __version__
from ringserve.frontend.sessions.registry import Sessions
from ringserve.server.console.routes import console_routes
from ringserve.server.fleet.replica import Replica
from ringserve.server.http.access import Access
from ringserve.server.http.audit import Audited
from ringserve.server.http.errors import add_error_handlers
from ringserve.server.http.middleware import CountRefusals, KeyCheck, RequestIds, SiteCheck, Wiped
from ringserve.server.http.openapi import DocumentedApp, error_responses
from ringserve.server.openai.missing_routes import missing_routes
from ringserve.server.openai.responses.routes import response_routes
from ringserve.server.openai.routes import model_routes, status_routes
from ringserve.server.service import Service
from ringserve.server.streams.routes import stream_routes


def create_app(
    service: Service, sessions: Sessions, access: Access, replica: Replica | None = None
) -> FastAPI:
    settings = service.settings
    app: FastAPI = DocumentedApp(
        title="ringserve",
        version=__version__,
        root_path=settings.root_path,
        openapi_url="/openapi.json" if settings.openapi else None,
        responses=error_responses(),
        # FastAPI's pages load their scripts from other sites, and its telemetry records URLs and
        # exceptions for whichever exporter the environment names.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        middleware=[
            Middleware(Wiped, service.wiper),
            Middleware(CountRefusals, service.metrics.count_refusal),
            Middleware(RequestIds),
            Middleware(Audited, service, access, routes=lambda: app.openapi()["paths"]),
            Middleware(SiteCheck, access),
            # Before the key check, since a browser's preflight carries no key.
            Middleware(
                CORSMiddleware,
                allow_origins=access.allowed_origins,
                allow_credentials=settings.allow_credentials,
                allow_methods=settings.allowed_methods,
                allow_headers=settings.allowed_headers,
                expose_headers=["X-Request-Id", "X-Audit-Id", "Retry-After"],
            ),
            Middleware(KeyCheck, access),
        ],
    )
    add_error_handlers(app)
    service.metrics.watch_streams(lambda: sessions.queued_tokens)
    app.include_router(model_routes(service))
    app.include_router(response_routes(service, access))
    app.include_router(status_routes(service))
    app.include_router(stream_routes(sessions, access, service.wiper, replica))
    if replica is not None:
        app.include_router(replica.routes())
    app.include_router(console_routes(service, access))
    app.include_router(missing_routes())
    return app
