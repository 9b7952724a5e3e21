"""Checks of the set-up, each with its fix. None contacts a provider."""
