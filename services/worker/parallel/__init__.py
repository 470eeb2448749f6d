"""How a model is sharded over ranks, and the collectives between them."""
