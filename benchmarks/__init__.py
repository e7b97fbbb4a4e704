"""Benchmarks of the router, the official SDK and bare httpx. docs/performance.md describes the method."""
