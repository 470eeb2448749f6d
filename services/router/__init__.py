"""The router: serves the HTTP APIs, and sends each request to a tokenizer, a worker and a detokenizer."""
