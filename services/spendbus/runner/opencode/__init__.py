"""The adapter for OpenCode V2."""
