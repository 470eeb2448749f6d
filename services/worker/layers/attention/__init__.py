"""Attention layers: GQA, MLA, compressed attention and the gated delta net."""
