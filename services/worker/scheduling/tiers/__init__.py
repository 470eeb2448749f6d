"""The prefix cache's host and disk tiers: which pages they hold, and which to move. The ranks move the bytes."""
