"""Expert rebalancing (EPLB): experts move between ranks, and busy ones are copied, while the model serves."""
