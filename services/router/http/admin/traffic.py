"""`/set_traffic`, which holds a model's versions at given shares of its requests."""

from starlette.requests import Request
from starlette.responses import Response

from trunkline.router.errors import RequestError
from trunkline.router.fleet.pool_store import PoolStore
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.traffic import TOLERANCE
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import JsonObject
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import json_response
from trunkline.router.requests import limits


class TrafficFields(ModelFields, kw_only=True):
    shares: JsonObject


class TrafficRoutes:
    def __init__(self, fleet: Fleet, store: PoolStore) -> None:
        self._fleet = fleet
        self._store = store

    async def set(self, request: Request) -> Response:
        given = TrafficFields.read(body := await read_json(request)).shares
        if not given.is_set:
            given.wrong_type("an object")
        pool, shares = pool_of(self._fleet, request, body, is_strict=True), {}
        for name in given.mapping():
            version = pool.find_version(Field(name, "a key of shares").required_text(limits.LABEL_CHARACTERS))
            if version.id in shares or not given[name].is_set:
                given.refuse(f"must give the version {version.id} one number")
            shares[version.id] = given[name].number(0.0, 0, 1)
        if (rest := 1 - sum(shares.values())) < -TOLERANCE:
            raise RequestError("shares must add up to at most 1")
        # The rest is assigned to the other current versions, so that a later version does not get it all at once.
        others = [each.id for each in pool.present if each.id not in shares]
        if shares and rest > TOLERANCE:
            shares |= {other: rest / len(others) for other in others}
        await self._store.hold_shares(pool, shares)
        return json_response(pool.describe())
