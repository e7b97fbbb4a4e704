"""A client-side agent loop on the Messages API, which uses the same handlers as a session."""
