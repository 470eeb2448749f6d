"""Compiling at start-up, and the cache of what was compiled and checked."""
