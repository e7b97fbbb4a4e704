"""The simulated server's HTTP interface."""
