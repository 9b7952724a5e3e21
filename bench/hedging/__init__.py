"""What hedging gains and costs: the real guard, a fake clock, and assumed models."""
