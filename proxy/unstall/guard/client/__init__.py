"""The client of an exchange: what it has been sent, and how it is told of a failure."""
