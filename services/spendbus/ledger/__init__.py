"""Events to snapshots."""
