"""Triton's mbarrier wait has no timeout. This adds one to the PTX, so that a bug cannot hang the GPU."""

import hashlib
import re
from typing import Any

import triton

_ENDLESS_WAIT = re.compile(r"waitLoop:[^;]*?(?P<attempt>mbarrier\.try_wait[^;]+;)[^;]*@!complete bra\.uni waitLoop;")
# The timer's upper half ticks every 4.3 s. Reading it would delay a usual wait, so the first tries are only counted.
_LIMITED_WAIT = r""".reg .s32 tries, began, waited;
\g<attempt>
@complete bra.uni passed;
mov.s32 tries, 0;
counted:
.pragma "nounroll";
\g<attempt>
@complete bra.uni passed;
add.s32 tries, tries, 1;
setp.lt.s32 complete, tries, 64;
@complete bra.uni counted;
mov.u32 began, %globaltimer_hi;
timed:
\g<attempt>
@complete bra.uni passed;
mov.u32 waited, %globaltimer_hi;
sub.s32 waited, waited, began;
setp.lt.s32 complete, waited, 4;
@complete bra.uni timed;
trap;
passed:"""
_CACHE_KEY = hashlib.sha256(_LIMITED_WAIT.encode()).hexdigest()


def with_limited_waits(ptx: str) -> str:
    limited, count = _ENDLESS_WAIT.subn(_LIMITED_WAIT, ptx)
    if count != ptx.count("mbarrier.try_wait"):
        raise RuntimeError(f"Triton {triton.__version__} waits for barriers in a way that has no time limit")
    return limited


def _extend_compiler(_: Any = None, stages: Any = None, __: Any = None, language: Any = None, *___: Any) -> Any:
    """Newer versions of Triton also call this without arguments, for their caches' keys."""
    if stages and language.name == "GLUON":
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *given: with_limited_waits(make_ptx(*given))
    return _CACHE_KEY, _CACHE_KEY


def limit_gluon_waits() -> None:
    triton.knobs.runtime.add_stages_inspection_hook = _extend_compiler
