"""The HTTP server. Each API parses into one internal request type, and renders replies from its samples' logs."""
