"""`Engine`. It runs the services of `trunkline serve` on private unix sockets, so its behaviour is the server's."""

import json
import os
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlencode

import pybase64
from tqdm.auto import tqdm

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.flags import Given
from trunkline.common.settings.parsing import resolve_flags
from trunkline.common.settings.spellings.names import OWN_FLAGS, closest_name, find_rule, normalized
from trunkline.offline.batches import Body, as_lists, is_nested, split_prompts
from trunkline.offline.client import RouterClient
from trunkline.offline.errors import EngineError
from trunkline.offline.runtime import Call, Runtime

_CHAT = "/v1/chat/completions"
_UNLIMITED_QUEUE = 2**31 - 1


class Engine:
    """A loaded model. The keyword arguments are the flags of `trunkline serve`, with underscores.

    >>> with Engine(model_path="ibm-granite/granite-3.1-1b-a400m-instruct") as engine:
    ...     reply = engine.generate("The capital of France is", {"max_new_tokens": 8})

    Each method takes the fields of the HTTP route with its name, and returns that route's reply. A refusal raises
    `EngineError`. Methods may be called from several threads and event loops at once.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        try:
            self._runtime = Runtime(_settings({"model_path": model_path, **flags}))
        except StartupError as error:
            raise EngineError(str(error)) from None
        self._is_partly_updated = False
        self._shutdown = weakref.finalize(self, self._runtime.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the engine's processes, which frees the GPU. This also happens when the engine is dropped."""
        self._shutdown()

    def generate(self, prompt: Any = None, sampling_params: Any = None, *, use_tqdm: bool = True, **fields: Any) -> Any:
        """`prompt` is the field `text`. A batch gives a list of replies, and `stream=True` an iterator of chunks."""
        body = _generate_body(prompt, sampling_params, fields)
        if body.get("stream"):
            return self._keep_alive(self._runtime.stream("/generate", body))
        return self._runtime.run(_generation("/generate", body, split_prompts(body), use_tqdm))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, *, use_tqdm: bool = True, **fields: Any
    ) -> Any:
        """As `generate`. With `stream=True`, the result is an async iterator."""
        body = _generate_body(prompt, sampling_params, fields)
        if body.get("stream"):
            return self._keep_alive(self._runtime.stream_async("/generate", body))
        return await self._runtime.run_async(_generation("/generate", body, split_prompts(body), use_tqdm))

    def chat(self, messages: Any, *, use_tqdm: bool = True, **fields: Any) -> Any:
        """A chat completion for a list of messages, or a list of them for a list of conversations."""
        messages = as_lists(messages)
        body = {"messages": messages, **fields}
        if body.get("stream"):
            return self._keep_alive(self._runtime.stream(_CHAT, body))
        batch = [body | {"messages": each} for each in messages] if is_nested(messages) else None
        return self._runtime.run(_generation(_CHAT, body, batch, use_tqdm))

    def update_weights_from_disk(self, model_path: str | os.PathLike[str], **fields: Any) -> Any:
        return self.post("/update_weights_from_disk", model_path=_for_worker(model_path), **fields)

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str], **fields: Any) -> Any:
        """Needs `enable_lora=True`. A request then names the adapter with `lora_path=lora_name`."""
        return self.post("/load_lora_adapter", lora_name=lora_name, lora_path=_for_worker(lora_path), **fields)

    def unload_lora_adapter(self, lora_name: str) -> Any:
        return self.post("/unload_lora_adapter", lora_name=lora_name)

    def update_weights_from_tensor(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], **fields: Any
    ) -> Any:
        """Takes torch tensors on any device, by their names in the checkpoint."""
        from safetensors.torch import save  # Here, since it imports torch.

        # safetensors refuses tensors that share memory, as views of a fused weight do.
        copies = {
            name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in dict(named_tensors).items()
        }
        files = [pybase64.b64encode_as_string(save(copies))]
        return self.post("/update_weights_from_tensor", serialized_named_tensors=files, **fields)

    def update_weights_from_shared_memory(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], *, bucket_bytes: int = 2**30, **fields: Any
    ) -> None:
        """Takes any number of torch tensors, which stay on their device. Nothing is generated meanwhile.

        If it fails after some have been written, generation stays paused until a later update has ended.
        """
        from trunkline.offline.bucket import Bucket  # Here, since it imports torch.

        def send(tensors: dict[str, Any]) -> None:
            # Set first, since the ranks go on writing if a second Ctrl-C ends the wait for their reply.
            was_partly_updated, self._is_partly_updated = self._is_partly_updated, True
            try:
                self.post("/update_weights_from_shared_memory", **tensors, **fields)
            except EngineError:
                self._is_partly_updated = was_partly_updated
                raise

        bucket, other = Bucket(bucket_bytes), Bucket(bucket_bytes)  # One is filled while the ranks read the other.
        self.post("/begin_weight_update")
        try:
            with ThreadPoolExecutor(1) as sender:
                sent = sender.submit(lambda: None)
                for name, tensor in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
                    if not bucket.fits(name, tensor):
                        tensors = bucket.take()
                        sent.result()
                        sent, bucket, other = sender.submit(send, tensors), other, bucket
                    bucket.add(name, tensor)
                sent.result()
                if bucket:  # In the thread too, so that Ctrl-C does not free memory that the ranks are reading.
                    sender.submit(send, bucket.take()).result()
            self._is_partly_updated = False
        finally:
            if not self._is_partly_updated:
                self.post("/end_weight_update")

    def flush_cache(self, timeout: float = 0) -> None:
        self.post("/flush_cache?" + urlencode({"timeout": timeout}))

    def get_server_info(self) -> Any:
        return self._runtime.run(lambda client: client.call("/server_info"))

    def post(self, route: str, /, **fields: Any) -> Any:
        """Calls any other route, such as `/tokenize`, `/pause_generation` or `/release_memory_occupation`."""
        return self._runtime.run(lambda client: client.call(route, fields))

    def _keep_alive(self, stream: Any) -> Any:
        """A stream holds its engine, which would otherwise shut down if nothing else refers to it."""
        weakref.finalize(stream, id, self)
        return stream


def _settings(keywords: dict[str, Any]) -> Settings:
    config = keywords.pop("config", None)
    given: dict[str, Given] = {}
    for keyword, value in keywords.items():
        if not find_rule(name := normalized(keyword)):
            similar = (closest_name(name, ["config"]) or "").replace("-", "_")
            raise TypeError(f"Engine has no flag {keyword!r}" + (f"; did you mean {similar!r}?" if similar else ""))
        if value is not None:
            if (field := OWN_FLAGS[name].field if name in OWN_FLAGS else name) in given:
                raise TypeError(f"{field} is given twice, the second time as {keyword}")
            text = json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else str(value)
            given[field] = Given(name, text, f"--{name}")
    # Request and load logs are off by default: a script gets its results directly, and has a progress bar.
    quiet = [Given(name, "true", name) for name in ("disable-log-requests", "disable-log-stats")]
    resolution = resolve_flags([*quiet, *given.values()], config and str(config), os.environ)
    resolution.log_passed_over()
    settings = resolution.settings
    if settings.node_rank:
        raise StartupError("an Engine runs on node 0: start the other nodes with `trunkline serve`")
    if settings.max_queued_requests is None:  # There is no other client to protect from a large batch.
        return replace(settings, max_queued_requests=_UNLIMITED_QUEUE)
    return settings


def _for_worker(path: str | os.PathLike[str]) -> str:
    """The worker keeps the directory that it was started in, which this program may have left."""
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(path)


def _generate_body(prompt: Any, sampling_params: Any, fields: Body) -> Body:
    if prompt is not None and fields.get("text") is not None:
        raise TypeError("give the prompt as `prompt` or as `text`, not both")
    given = [("text", prompt), ("sampling_params", sampling_params), *fields.items()]
    return {name: as_lists(value) for name, value in given if value is not None}


def _generation(route: str, body: Body, batch: list[Body] | None, use_tqdm: bool) -> Call[Any]:
    async def call(client: RouterClient) -> Any:
        if batch is None:
            return await client.generate(route, body)
        with tqdm(total=len(batch), unit="prompt", disable=not use_tqdm or len(batch) < 2) as progress:
            replies = await client.generate_all(route, batch, progress.update)
        # With n above 1, `/generate` gives one flat list of all prompts' samples.
        return [sample for reply in replies for sample in (reply if isinstance(reply, list) else [reply])]

    return call
