"""From bytes to frames: SSE, AWS's event stream, JSON and content codings."""
