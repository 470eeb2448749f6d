"""The frontend's side of live weight updates."""
