"""The dashboard, its HTTP API, metrics and webhooks."""
