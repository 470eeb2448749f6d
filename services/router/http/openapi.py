"""`/openapi.json`: the routes, with request schemas generated from their declared fields."""

from collections.abc import Iterable
from typing import NamedTuple

from trunkline import __version__
from trunkline.router.http.access import Access
from trunkline.router.http.declarations import Fields, Schema, schema


class Operation(NamedTuple):
    paths: str  # Separated by spaces, as are the methods.
    methods: str
    access: Access
    summary: str
    fields: tuple[type[Fields], ...] = ()


def document(operations: Iterable[Operation]) -> Schema:
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    paths: dict[str, Schema] = {}
    for operation in operations:
        for path in operation.paths.replace(":path", "").split():
            for method in operation.methods.split():
                paths.setdefault(path, {})[method.lower()] = _describe(operation, path, method)
    info = {"title": "trunkline", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"securitySchemes": keys}}


def _describe(operation: Operation, path: str, method: str) -> Schema:
    described: Schema = {
        "summary": operation.summary,
        "description": f"Key: {operation.access.value}.",
        "security": [] if operation.access in (Access.STATIC, Access.OPEN) else [{"bearer": []}, {"header": []}, {}],
        "responses": {"200": {"description": "Done."}, "default": {"description": "Refused; the body says why."}},
    }
    if "{name}" in path:
        described["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    if operation.fields and method != "GET":
        described["requestBody"] = {"content": {"application/json": {"schema": schema(*operation.fields)}}}
    return described
