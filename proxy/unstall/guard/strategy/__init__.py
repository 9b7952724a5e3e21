"""What should follow a failure, and where a hedge may go. A strategy decides; it does nothing."""
