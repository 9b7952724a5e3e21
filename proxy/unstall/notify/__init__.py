"""Notifications: events, the outbox that keeps them, and the senders that deliver them."""
