"""The `model` field of the routes that do not generate."""

from starlette.requests import Request

from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.declarations import Fields, Label
from trunkline.router.http.fields import Field


class ModelFields(Fields, kw_only=True):
    model: Label | None = None


def model_name(request: Request, body: Field | None = None) -> str | None:
    """From the body, or else from the query."""
    return (body and ModelFields.read(body).model) or request.query_params.get("model")


def pool_of(fleet: Fleet, request: Request, body: Field | None = None, *, is_strict: bool = False) -> ModelPool:
    """The routes that change a model are strict, so that a call for one that has not joined yet changes no other."""
    return fleet.resolve(model_name(request, body), is_strict=is_strict)


def pools_of(fleet: Fleet, request: Request, body: Field | None = None) -> list[ModelPool]:
    """The model that the request names, or else all."""
    name = model_name(request, body)
    return [fleet.resolve(name, is_strict=True)] if name else fleet.listed()
