"""The tasks of one attached session."""
