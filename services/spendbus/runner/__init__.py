"""The meter, and an adapter for each runtime."""
