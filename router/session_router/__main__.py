"""`python -m session_router`."""

from ._cli import main

main()
