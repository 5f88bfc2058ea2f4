"""/openapi.json, made from the routes and the structs that read their bodies, so that it cannot drift from them."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from ...protocol.request import invalid
from . import ignored
from .adapter import ApiAdapter, Route

_PARAMETER = re.compile(r"\{(\w+)(?::[^}]*)?\}")  # aiohttp's syntax may give it a pattern
_DESCRIPTION = (
    f"In a body, a null counts as left out. Unknown fields are ignored, and named in {ignored.HEADER}."
)
_OBJECT = {"schema": {"type": "object"}}


def document(apis: Sequence[ApiAdapter], open_paths: Mapping[str, str]) -> dict[str, Any]:
    """`open_paths` need no key. Each comes with its summary."""
    routes = [(api, route) for api in apis for route in api.routes()]
    bodies = list(dict.fromkeys(route.body for _, route in routes if route.body))
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(bodies, references, strict=True))
    paths: dict[str, dict[str, Any]] = {
        path: {"get": {"summary": summary, "security": [], "responses": {"200": {"description": "Success."}}}}
        for path, summary in open_paths.items()
    }
    for api, route in routes:
        operation = _operation(api, route)
        if route.body:
            content = {route.content_type: {"schema": schema_of[route.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbaton", "version": version("kvbaton"), "description": _DESCRIPTION},
        "paths": paths,
        "security": [{"apiKey": []}, {}],  # only a server with --api-key asks for it
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(api: ApiAdapter, route: Route) -> dict[str, Any]:
    success: dict[str, Any] = {"application/json": _OBJECT}
    if route.body and "stream" in route.body.__struct_fields__:
        success["text/event-stream"] = {"schema": {"type": "string"}}
    error = _OBJECT | {"example": api.error_body(invalid("model", "is wrong: expected `str`"), 400)}
    words = re.findall(r"[a-z0-9]+", _PARAMETER.sub(r"\1", route.path))
    return {
        "operationId": "_".join([route.method.lower(), *words]),
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "Success.", "content": success},
            "default": {"description": "An error.", "content": {"application/json": error}},
        },
    }
