"""Generates labelled fakes, paired with the user's own real speech."""

DEFAULT_CODEC = "kyutai/mimi"
DEFAULT_TRANSCRIBER = "openai/whisper-small"
