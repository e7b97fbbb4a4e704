"""The simulated server's state."""
