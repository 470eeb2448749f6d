"""How ranks share a model, and the collectives between them."""
