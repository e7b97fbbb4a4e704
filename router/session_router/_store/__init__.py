"""Persistence of claims, decisions, results and extension tables, in SQLite or PostgreSQL."""
