"""Each sample's log: its prompt and all its outputs. Replies are rendered from it, and failover resumes from it."""
