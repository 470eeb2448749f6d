"""Sessions: token histories that later requests continue."""
