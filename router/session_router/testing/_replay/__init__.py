"""Runs a router's approvers on recorded calls, without a server."""
