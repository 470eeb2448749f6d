"""Compiles grammars and computes their masks, so that a slow grammar delays only its own request.

A step waits for its masks while the device runs its forward pass, but only up to a deadline. A request that misses the
deadline, or keeps making steps wait, moves to background threads. Its sequences then join a step only when their masks
are ready.
"""

import functools
import logging
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from llguidance import LLTokenizer

from trunkline.common.errors import StartupError
from trunkline.common.grammars import GrammarError, load_vocabulary
from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import locate_tokenizer
from trunkline.worker.grammar.matcher import Matcher, RequestGrammars
from trunkline.worker.grammar.parser import CompiledGrammar, GrammarParser
from trunkline.worker.grammar.threads import DeadlinePool, FairPool
from trunkline.worker.step import SamplingParams

_CACHED_GRAMMARS = 64
_COMPILING_THREADS = 2
_MAX_MASK_THREADS = 8
# Masks may take this much longer than the rest of a step. Beyond that, the time counts against the slow requests.
_FREE_WAIT_SECONDS = 0.005
DEADLINE_SECONDS = 0.1
_REPLAY_SLICE_SECONDS = 0.01

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class MaskRequest:
    """Asks for one sequence's masks in a step."""

    matcher: Matcher
    drafts: Sequence[int] = ()
    # For its next token, and then after each draft that the grammar allows. Empty if it has failed or is late.
    masks: Sequence[bytes] = ()
    is_pending: bool = False  # It must not sample again before `Matcher.on_ready`.


@dataclass(slots=True)
class _Task:
    """A thread may run it past the deadline, so it shares no mutable state with the matcher."""

    wanted: MaskRequest
    compiled: CompiledGrammar
    parser: GrammarParser | None
    token_ids: list[int]
    has_begun: bool = False
    cpu_seconds: float = 0.0
    result: list[bytes] | Exception | None = None


class GrammarManager:
    """All methods are for the engine's thread."""

    def __init__(self, vocabulary: LLTokenizer | str) -> None:
        """In place of a vocabulary, a string says why there is none. Every grammar then fails with it."""
        self.ready: deque[Matcher] = deque()  # From the background threads, until `deliver`.
        self._vocabulary = vocabulary
        self._requests: WeakValueDictionary[int, RequestGrammars] = WeakValueDictionary()
        self._compiled: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        self._recently_compiled: deque[CompiledGrammar] = deque(maxlen=_CACHED_GRAMMARS)  # Keeps them alive.
        cores = min(os.cpu_count() or 1, _MAX_MASK_THREADS)
        self._mask_threads = DeadlinePool(cores)
        self._compilers = FairPool(_COMPILING_THREADS, "grammar-compile")
        self._background = FairPool(max(1, cores // 2), "grammar-slow")
        self._last_wait_ended = 0.0

    @classmethod
    def load(cls, settings: Settings, vocab_size: int, eos_token_ids: Sequence[int]) -> "GrammarManager":
        """A model whose tokenizer llguidance cannot read is still served, without structured output."""
        if settings.skip_tokenizer_init:
            return cls("structured output needs a tokenizer, but the worker runs with --skip-tokenizer-init")
        try:
            return cls(load_vocabulary(locate_tokenizer(settings), vocab_size, eos_token_ids))
        except (GrammarError, StartupError) as error:
            logger.warning("%s", error)
            return cls(str(error))

    @property
    def is_busy(self) -> bool:
        return self._compilers.is_busy or self._background.is_busy or bool(self.ready)

    def start(
        self, request_key: int, grammar: str, output_ids: Sequence[int], sampling: SamplingParams
    ) -> tuple[Matcher, bool]:
        """A matcher that has taken `output_ids`, and whether it must not sample before `Matcher.on_ready`."""
        request = self._requests.setdefault(request_key, RequestGrammars()) if request_key else RequestGrammars()
        matcher = Matcher(request, grammar, output_ids, sampling.min_new_tokens, sampling.stop_token_ids)
        if output_ids:
            self._compute_in_background(matcher)
        elif compiled := self._compiled.get(grammar):
            matcher.compiled, matcher.mask = compiled, compiled.first_mask
            return matcher, False
        else:
            self._compilers.submit(request, self._deliver_after(matcher, self._compile(matcher)))
        return matcher, True

    def deliver(self) -> None:
        """Calls `on_ready` of the matchers that background threads have finished with."""
        for _ in range(len(self.ready)):
            if on_ready := self.ready.popleft().on_ready:
                on_ready()

    def fill(self, mask_requests: list[MaskRequest]) -> None:
        """Sets the masks of a step's requests. It takes at most about `DEADLINE_SECONDS`."""
        by_lexer: defaultdict[CompiledGrammar, list[_Task]] = defaultdict(list)
        for wanted in mask_requests:
            matcher = wanted.matcher
            if matcher.mask and (matcher.request.is_slow or not wanted.drafts):
                wanted.masks = [matcher.without_early_stops(matcher.mask, len(matcher.output_ids))]
            elif not matcher.request.is_slow:
                assert matcher.compiled
                parser, matcher.parser = matcher.parser, None
                token_ids = matcher.output_ids[parser.num_consumed if parser else 0 :]
                by_lexer[matcher.compiled].append(_Task(wanted, matcher.compiled, parser, token_ids))
        if by_lexer:
            self._run(list(by_lexer.values()))
        for wanted in mask_requests:
            matcher = wanted.matcher
            if not (wanted.masks or matcher.error):
                wanted.is_pending = True
                self._compute_in_background(matcher)
            elif matcher.request.is_slow:
                wanted.is_pending, matcher.on_advance = True, self._compute_in_background

    def _run(self, jobs: list[list[_Task]]) -> None:
        began, cancelled = time.monotonic(), threading.Event()
        self._mask_threads.run([functools.partial(_compute, tasks, cancelled) for tasks in jobs], DEADLINE_SECONDS)
        cancelled.set()
        ended = time.monotonic()
        has_delayed_step = ended - began > _FREE_WAIT_SECONDS + began - self._last_wait_ended
        self._last_wait_ended = ended
        costs: defaultdict[RequestGrammars, list[float]] = defaultdict(lambda: [0.0, 0])
        for task in (task for tasks in jobs for task in tasks):
            wanted, matcher, result = task.wanted, task.wanted.matcher, task.result
            if result is None:
                costs[matcher.request][0] += DEADLINE_SECONDS * task.has_begun
            elif isinstance(result, Exception):
                matcher.error = result
            else:
                wanted.masks, matcher.parser = result, task.parser
            if has_delayed_step:
                cost = costs[matcher.request]
                cost[0] += task.cpu_seconds
                cost[1] += len(wanted.masks)
            elif matcher.request.debt_seconds:
                costs[matcher.request][1] += 1
        for request, (cpu_seconds, masks) in costs.items():
            request.charge(cpu_seconds, int(masks))

    def _compute_in_background(self, matcher: Matcher) -> None:
        self._background.submit(matcher.request, self._deliver_after(matcher, self._catch_up(matcher)))

    # The rest runs in the pools' threads, while the engine leaves the matcher alone.

    def _deliver_after(self, matcher: Matcher, job: Iterator[None]) -> Iterator[None]:
        try:
            while not (matcher.is_closed or next(job, True)):
                yield
        except Exception as error:
            matcher.error = error
        self.ready.append(matcher)

    def _compile(self, matcher: Matcher) -> Iterator[None]:
        if not (compiled := self._compiled.get(matcher.grammar)):
            compiled = self._compiled[matcher.grammar] = CompiledGrammar(self._tokenizer(), matcher.grammar)
            self._recently_compiled.append(compiled)
        matcher.compiled, matcher.mask = compiled, compiled.first_mask
        yield from ()

    def _catch_up(self, matcher: Matcher) -> Iterator[None]:
        """Computes the next mask on the request's private lexer, after replaying what that has not seen."""
        request, grammar = matcher.request, matcher.grammar
        if grammar not in request.private:
            request.private[grammar] = CompiledGrammar(self._tokenizer(), grammar, is_private=True)
            yield
        compiled, parser = request.private[grammar], matcher.parser
        if parser is None or parser.compiled is not compiled:
            parser = GrammarParser(compiled)
        slice_began = time.monotonic()
        for token_id in matcher.output_ids[parser.num_consumed :]:
            if time.monotonic() - slice_began > _REPLAY_SLICE_SECONDS:
                yield
                slice_began = time.monotonic()
            parser.consume(token_id)
        began = time.thread_time()
        mask = parser.mask()
        request.charge(time.thread_time() - began, 1)
        matcher.compiled, matcher.parser, matcher.mask = compiled, parser, mask

    def _tokenizer(self) -> LLTokenizer:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        return self._vocabulary


def _compute(tasks: list[_Task], cancelled: threading.Event) -> None:
    """The tasks share a lexer, so one thread takes them in turn."""
    began, users = time.thread_time(), tasks[0].compiled.users
    users.add(threading.get_ident())
    for task in tasks:
        if cancelled.is_set():
            break
        task.has_begun = True
        try:
            result: list[bytes] | Exception = _masks(task)
        except Exception as error:
            result = error
        task.cpu_seconds, began = (now := time.thread_time()) - began, now
        task.result = result
    users.discard(threading.get_ident())


def _masks(task: _Task) -> list[bytes]:
    parser = task.parser = task.parser or GrammarParser(task.compiled)
    for token_id in task.token_ids:
        parser.consume(token_id)
    adjust = task.wanted.matcher.without_early_stops
    masks = [adjust(parser.mask(), parser.num_consumed)]
    if task.wanted.drafts:
        parser = parser.fork()
        for token_id in task.wanted.drafts:
            if not masks[-1][token_id // 8] >> token_id % 8 & 1:
                break
            parser.consume(token_id)
            try:
                masks.append(adjust(parser.mask(), parser.num_consumed))
            except GrammarError:
                break
    return masks
