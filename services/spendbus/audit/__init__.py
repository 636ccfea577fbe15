"""Replay and export."""
