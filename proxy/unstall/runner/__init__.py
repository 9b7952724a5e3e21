"""Run one command behind a private proxy, and say how its work ended."""
