"""Speculative decoding: the drafters, and the steps that verify their drafts."""
