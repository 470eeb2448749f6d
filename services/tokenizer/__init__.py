"""The tokenizer service: texts and conversations to token ids, and output constraints to grammars."""
