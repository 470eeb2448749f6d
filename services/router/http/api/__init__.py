"""The generation APIs. Each parses into one internal request, and renders its reply."""
