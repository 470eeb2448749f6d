"""trunkline: a server for mixture-of-experts language models. Every Python name is internal."""

__version__ = "0.1.0"
