"""Sockets, addresses and time, with no knowledge of mitmproxy."""
