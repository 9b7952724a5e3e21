"""The parts of an exchange that run its attempts, pick the winner, and keep the account."""
