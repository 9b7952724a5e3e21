"""Finished requests in SQLite: metadata only."""
