"""Creates a session for a router: builds the request, uploads the files and sends the request."""
