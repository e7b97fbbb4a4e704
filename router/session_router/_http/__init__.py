"""HTTP transport for the API: the client, retries, rate limiting and server-sent events."""
