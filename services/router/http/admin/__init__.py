"""The routes that do not generate: health, metrics, sessions, profiles and weight updates."""
