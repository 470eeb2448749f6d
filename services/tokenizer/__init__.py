"""Chat templates and encodings: messages to token ids."""
