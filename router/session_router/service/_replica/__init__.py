"""One process of a service: its lease and the sessions that it owns."""
