"""The HTTP side: each dialect parses into one internal request, and renders views of its logs."""
