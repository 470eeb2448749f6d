import base64

import numpy as np
import pytest

from tests.support.servers import eventually


def test_the_experts_load_counts_the_routes_of_decoded_tokens(server):
    def load():
        reply = server.http.get("/status/experts", params={"worker": worker}).json()
        return reply["layers"], np.reshape(reply["tokens"], (-1, reply["experts"]))

    eventually(server.is_idle)
    [worker] = server.http.get("/status/data").json()["model"]["workers"]
    layers, before = load()
    sampling = {"max_new_tokens": 300, "ignore_eos": True}
    meta = server.generate(input_ids=[7, 8, 9], sampling_params=sampling, return_routed_experts=True)["meta_info"]
    routes = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).reshape(meta["routed_experts_shape"])
    assert layers == [layer for layer in range(routes.shape[1]) if layer != 1]  # That one is dense.
    expected = [np.bincount(routes[3:, layer].ravel(), minlength=16) for layer in layers]
    np.testing.assert_array_equal(load()[1] - before, expected)


@pytest.mark.parametrize("path", ["/status/routes.py", "/status/..%2Froutes.py", "/status/experts?worker=absent"])
def test_anything_else_is_not_found(server, path):
    assert server.http.get(path).status_code == 404
