"""The API for handlers: registration, and the objects that handlers receive."""
