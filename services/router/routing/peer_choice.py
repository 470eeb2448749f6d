"""Names a peer that has cached more of a prompt than its worker. The worker decides whether pulling that is quicker."""

import itertools

from trunkline.common.images import PromptImage
from trunkline.common.rpc.worker_pb2 import PeerPrefix
from trunkline.common.token_ids import ID_BYTES
from trunkline.router.fleet.members import Member
from trunkline.router.routing.prefill_pairing import has_same_weights
from trunkline.router.routing.prefix_index import PrefixIndex

_MIN_TOKENS = 256
_CANDIDATES = 4


def choose_peer(
    worker: Member, index: PrefixIndex, packed_ids: bytes, cache_salt: str, images: tuple[PromptImage, ...] = ()
) -> PeerPrefix | None:
    """The peer may be draining."""
    length, key, model = len(packed_ids) // ID_BYTES, worker.lease.worker.peer_cache_key, index.of(worker)
    if length <= _MIN_TOKENS or not key or len(model.caches) < 2:
        return None
    match = model.match(packed_ids, cache_salt, images)
    longest = next(iter(match.tokens.values()), 0)
    if (least := match.tokens.get(worker, 0) + _MIN_TOKENS) > longest:
        return None
    if longest == length:  # A hit ends before the last token, and a peer with windows or snapshots may have none there.
        match = model.match_hashes({size: hashes[: (length - 1) // size] for size, hashes in match.hashes.items()})
    holders = itertools.takewhile(lambda holder: holder[1] >= least, match.tokens.items())
    able = (
        (peer, tokens)
        for peer, tokens in holders
        if peer.is_reachable and peer.lease.worker.peer_cache_key == key and has_same_weights(peer, worker)
    )
    if not (candidates := list(itertools.islice(able, _CANDIDATES))):
        return None
    peer, tokens = min(candidates, key=lambda holder: (-holder[1], holder[0].samples))
    return PeerPrefix(worker_id=peer.id, address=peer.lease.address, tokens=tokens)
