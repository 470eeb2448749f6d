"""`PagedRows` inside kernels."""

from typing import Any

import triton
import triton.language as tl

from trunkline.worker.kernels.ops.latent import PagedRows


def row_arguments(cache: PagedRows | None) -> tuple[Any, Any, int, int]:
    """The pages, the page table, its stride, and the rows of a page."""
    return (*cache, cache.page_table.stride(0), cache.pages.shape[1]) if cache else (None, None, 0, 0)


@triton.jit
def row_starts(pages, slot_table, rows, wanted, PAGE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to these rows of a slot. Those that are not wanted may be any number."""
    page = tl.load(slot_table + rows // PAGE, wanted, 0).to(tl.int64)
    return pages + (page * PAGE + rows % PAGE) * WIDTH
