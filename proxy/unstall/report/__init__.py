"""Readers of the record stream: status, metrics, the log, history and notifications."""
