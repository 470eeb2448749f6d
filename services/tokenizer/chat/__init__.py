"""Turns a conversation into the text of a prompt."""
