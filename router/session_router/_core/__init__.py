"""Applies events to the session state and derives the required actions. No I/O, clock or event loop."""
