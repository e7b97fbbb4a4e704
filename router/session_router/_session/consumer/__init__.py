"""Reads a session's streams and history, and applies the events to its state."""
