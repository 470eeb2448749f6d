"""HTTP, validation, admission and the log of each request."""
