"""NATS. No other package imports the client."""
