"""Snapshots to notices and aborts."""
