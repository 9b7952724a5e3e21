"""A proxy that keeps coding agents from hanging on stalled LLM streams.

The command line, the admin API and the metrics are the public interface. The modules here are internal.
"""
