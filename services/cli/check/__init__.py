"""`trunkline check`: whether a model can be served, in how much memory, and how fast."""
