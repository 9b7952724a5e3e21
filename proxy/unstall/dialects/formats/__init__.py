"""From frames to events: one file for each provider's format."""
