"""The web page, and the routes that give it its figures."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import APIRouter, FastAPI, Query, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from ringserve.config import EngineConfig
from ringserve.core.capacity import DEFAULT_WINDOW
from ringserve.errors import OverloadedError, RequestError, StartupError
from ringserve.frontend.engine import Engine
from ringserve.models.config import read_model_config
from ringserve.planner.costs import Prices
from ringserve.planner.drawing import curves, sample_pool
from ringserve.planner.hardware import PRESETS, THIS_MACHINE
from ringserve.planner.money import parse_amount
from ringserve.planner.node import GPU_FIELDS, NodeSetup, plan_node
from ringserve.planner.plan import MAX_STREAM_LENGTH, MAX_STREAMS, Demand, Plan
from ringserve.planner.report import cost_rows
from ringserve.planner.shape import BUILT_IN, built_in_shape
from ringserve.server.http.access import Access
from ringserve.server.http.errors import add_error_handlers
from ringserve.server.http.listener import Listener
from ringserve.server.http.middleware import RequestIds, SiteCheck
from ringserve.server.service import Service

MAX_WAITING_PLANS = 16
MAX_DRAWN_WINDOW = 1 << 17

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
OWN_MODEL = "own"


class Controls(BaseModel):
    """The page's controls. The model is a choice from a list, so a visitor names no file."""

    model: str = Field(default="llama-70b", max_length=64)
    hardware: str = Field(default="h100", max_length=64)
    attention_sinks: int = Field(default=4, ge=0, le=MAX_DRAWN_WINDOW)
    window: int = Field(default=DEFAULT_WINDOW, ge=1, le=MAX_DRAWN_WINDOW)
    streams: int = Field(default=1000, ge=1, le=MAX_STREAMS)
    stream_length: int = Field(default=Demand.stream_length, ge=1, le=MAX_STREAM_LENGTH)
    quantization: Literal["none", "int4", "int8", "fp8", "compressed-tensors"] = "none"
    kv_cache_dtype: Literal["auto", "int8", "fp8", "bfloat16", "float16", "float32"] = "auto"
    node_price: str = Field(default="", max_length=100)
    running_cost: str = Field(default="", max_length=100)


@dataclass(frozen=True)
class Planner:
    """Where the page's controls start, and all that it has no control for."""

    setup: NodeSetup  # its shape joins the built-in ones
    start: Controls = field(default_factory=Controls)
    demand: Demand = field(default_factory=Demand)
    terms: dict[str, Any] = field(default_factory=dict)  # the other fields of Prices

    def models(self) -> dict[str, str]:
        name = self.setup.config.model
        return BUILT_IN if name in BUILT_IN else {OWN_MODEL: PurePath(name).name} | BUILT_IN

    def stream_limit(self) -> dict[str, int]:
        """The --max-streams of the plans or, where they lift it, the default that a server has."""
        limit = self.setup.config.max_streams
        lifted = limit == MAX_STREAMS
        return {"lifted": lifted, "value": EngineConfig.max_streams if lifted else limit}

    def answer(self, controls: Controls) -> dict[str, Any]:
        """A combination that cannot work is an answer too: sliders pass through many."""
        if controls.model not in self.models():
            raise RequestError("There is no such model; see /console/setup.", param="model")
        if controls.hardware not in (THIS_MACHINE, *PRESETS):
            raise RequestError("There is no such hardware; see /console/setup.", param="hardware")
        demand = replace(
            self.demand, streams=controls.streams, stream_length=controls.stream_length
        )
        try:
            plan = Plan(plan_node(self._setup(controls)), demand)
        except (StartupError, RequestError) as error:
            return {"problem": str(error)}
        price_problem = None
        try:
            plan = Plan(plan.node, demand, self._prices(controls))
        except RequestError as error:
            price_problem = str(error)
        return {
            "plan": plan.as_json(),
            "curves": curves(plan),
            "sample": sample_pool(plan),
            "costs": cost_rows(plan),
            "price_problem": price_problem,
        }

    def _setup(self, controls: Controls) -> NodeSetup:
        setup, own = self.setup, controls.model == OWN_MODEL
        config = replace(
            setup.config,
            model=self.models()[controls.model],
            attention_sinks=controls.attention_sinks,
            window=controls.window,
            quantization=None if controls.quantization == "none" else controls.quantization,
            kv_cache_dtype=controls.kv_cache_dtype,
        )
        shape = setup.shape if own else built_in_shape(controls.model)
        setup = replace(setup, config=config, shape=shape, hardware=controls.hardware)
        if controls.hardware == self.start.hardware:
            return setup
        # What the command line said of one device does not hold for another.
        setup = replace(setup, config=replace(config, threads=None), memory_bandwidth=None)
        if controls.hardware != THIS_MACHINE:
            return setup
        unset: dict[str, Any] = dict.fromkeys(GPU_FIELDS)
        return replace(setup, **unset)

    def _prices(self, controls: Controls) -> Prices | None:
        price, running = controls.node_price.strip(), controls.running_cost.strip()
        if running and not price:
            raise RequestError("Give the price of a node too; it may be 0.")
        running_cost = parse_amount(running) if running else None
        if not price:
            return None
        return Prices(node_price=parse_amount(price), running_cost=running_cost, **self.terms)


def console_routes(service: Service, access: Access) -> APIRouter:
    """The page of a running server."""
    engine, name = service.engine, service.settings.model_names[0]
    config = EngineConfig(model=name, block_size=engine.config.block_size, max_streams=MAX_STREAMS)
    planner = Planner(
        NodeSetup(
            config=config,
            shape=read_model_config(Path(engine.ready.model_folder), config.hf_overrides),
        )
    )
    layout = engine.layout
    served = {
        "name": name,
        "lines": engine.startup_lines[1:],
        "chat": engine.tokenizer.chat_template is not None,
        "window": engine.default_window,
        "recall": engine.config.recall,
        "max_recall": engine.config.max_recall,
        "kv_bytes_per_token": layout.block_bytes // layout.block_size * len(layout.group_windows),
    }
    router = _page_routes(planner, served, needs_key=access.owner(None) is None)

    @router.get("/console/node")
    async def node() -> dict[str, int]:
        return _node_figures(engine)

    return router


def serve_planner(planner: Planner, listener: Listener, on_ready: Callable[[], None]) -> None:
    """Serve the page without a model, until a signal comes."""
    access = Access(loopback=listener.loopback)
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        middleware=[Middleware(RequestIds), Middleware(SiteCheck, access)],
    )
    add_error_handlers(app)
    app.include_router(_page_routes(planner, None, needs_key=False))
    config = uvicorn.Config(
        app, ws="none", lifespan="off", log_level="warning", server_header=False
    )
    socket = listener.listen()
    on_ready()
    uvicorn.Server(config).run([socket])


def _page_routes(planner: Planner, served: dict[str, Any] | None, *, needs_key: bool) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = {
        file.name: file.read_bytes() for file in (resources.files(__package__) / "web").iterdir()
    }
    page = files.pop("index.html")
    if needs_key:  # so that the page asks for it, and does not find out by a 401
        page = page.replace(b'data-key="none"', b'data-key="needed"')
    headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
    one_at_a_time, waiting = asyncio.Lock(), 0

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(page, media_type="text/html", headers=headers)

    @router.get("/static/{name}")
    async def static(name: str) -> Response:
        media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
        if name not in files or media_type is None:
            raise HTTPException(404)
        return Response(files[name], media_type=media_type, headers=headers)

    @router.get("/console/setup")
    async def setup() -> dict[str, Any]:
        hardware = {THIS_MACHINE: "This machine"}
        hardware |= {
            key: PRESETS[key].name for key in sorted(PRESETS, key=lambda k: PRESETS[k].bandwidth)
        }
        return {
            "models": [{"id": key, "name": name} for key, name in planner.models().items()],
            "hardware": [{"id": key, "name": name} for key, name in hardware.items()],
            "start": planner.start.model_dump(),
            "served": served,
            "max_streams": planner.stream_limit(),
        }

    @router.get("/console/plan")
    async def plan(controls: Annotated[Controls, Query()]) -> dict[str, Any]:
        nonlocal waiting
        if waiting >= MAX_WAITING_PLANS:
            raise OverloadedError("Too many plans are waiting. Retry shortly.")
        waiting += 1
        try:
            async with one_at_a_time:  # planning shares the GIL with the sockets
                return await asyncio.to_thread(planner.answer, controls)
        finally:
            waiting -= 1

    return router


def _node_figures(engine: Engine) -> dict[str, int]:
    stats, layout = engine.stats(), engine.layout
    request_blocks = stats.ordinary_slots // layout.block_size
    counters = ("running", "waiting", "preemptions")
    tokens = ("prompt_tokens", "generation_tokens", "evicted_tokens")
    return {
        "pool_bytes": engine.capacity.num_blocks * layout.block_bytes,
        "ring_bytes": (stats.used_blocks - request_blocks) * layout.block_bytes,
        "request_bytes": request_blocks * layout.block_bytes,
        "streams_open": engine.streams.taken,
        **{name: getattr(stats, name) for name in (*counters, *tokens)},
    }
