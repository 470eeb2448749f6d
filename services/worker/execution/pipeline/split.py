"""Divides a model's layers among pipeline stages, so that the largest stage has the fewest bytes of weights."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.state import PagedState, RecurrentState


def stage_bytes_by_layer(model: Decoder, stages: int) -> list[int]:
    """The bytes of each layer's weights. The first has the embedding and the tower too, and the last the heads."""
    sizes = [each.weight_bytes for each in model.layer_sizes]
    sizes[0] += model.tower.weight_bytes if model.tower else 0
    embedding, rest = model.embed_head.embedding_bytes, model.builder.weights.bytes - sum(sizes)
    is_copied = stages > 1 and (model.builder.spec.tied_embeddings or model.draft_head)
    sizes[0] += embedding
    sizes[-1] += rest if is_copied else rest - embedding
    return sizes


def split_layers(sizes: Sequence[int], stages: int, together: int = 0) -> list[range]:
    """The first `together` layers stay in one stage."""
    if (extra := together - 1) > 0:
        if stages > len(sizes) - extra:
            raise StartupError(f"--pp-size can be at most {len(sizes) - extra} here, without --language-model-only")
        split = split_layers([sum(sizes[:together]), *sizes[together:]], stages)
        return [range(own.start and own.start + extra, own.stop + extra) for own in split]
    if stages > len(sizes):
        raise StartupError(f"--pp-size {stages} is more than the model's {len(sizes)} layers")
    ends = list(itertools.accumulate(sizes, initial=0))

    def cuts(limit: int) -> list[int]:
        """Each stage takes at most `limit` bytes, and at most an even share of layers if the rest still fit."""
        starts = [len(sizes)]  # The earliest layer at which each later stage could start.
        for _ in range(stages):
            starts.insert(0, bisect_left(ends, ends[starts[0]] - limit))
        if starts[0]:
            return []
        found = [0]
        for left, earliest in zip(range(stages, 0, -1), starts[1:], strict=True):
            start = found[-1]
            fitting = bisect_right(ends, ends[start] + limit) - 1
            found.append(max(earliest, min(fitting, start + (len(sizes) - start) // left)))
        return found

    limits = range(max(sizes), ends[-1] + 1)
    best = limits[bisect_left(limits, True, key=lambda limit: bool(cuts(limit)))]
    return [range(*pair) for pair in itertools.pairwise(cuts(best))]


def staged_states(model: Decoder, stages: list[range]) -> list[PagedState | RecurrentState]:
    """A whole model's KV cache entries, each with the stage that holds it. The draft head's are in the last."""
    owners = [
        stage for stage, layers in enumerate(stages) for layer in layers for _ in range(model.layer_sizes[layer].states)
    ]
    pairs = itertools.zip_longest(model.builder.states, owners, fillvalue=len(stages) - 1)
    return [replace(entry, stage=stage) for entry, stage in pairs]  # type: ignore[type-var, misc]
