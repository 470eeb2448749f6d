"""Settings of the router, the tokenizer and the detokenizer."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class FrontSettings:
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "The port to listen on.", minimum=1, maximum=65535)
    served_model_name: str | None = option(None, "The model's id in the API. By default, the model path.")
