"""Turns token ids into text, finds stops, parses reasoning and tool calls, and encodes routed experts as base64."""
