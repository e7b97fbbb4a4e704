"""Runs the scripts that simulate agents."""
