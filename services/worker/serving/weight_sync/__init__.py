"""The front's side of live weight updates."""
