"""The adapter for claude-agent-sdk. No other package imports the SDK."""
