"""Converts a function to a custom tool."""
