"""A rank's side of the host and disk tiers: pinned memory, the copies, and the files."""
