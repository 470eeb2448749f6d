"""Images: fetching, decoding and resizing them, and their places in a conversation."""
