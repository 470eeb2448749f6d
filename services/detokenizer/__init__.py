"""Token ids to text, stop strings, and base64 expert outputs."""
