"""The tables of a service, and the values that are stored in them."""
