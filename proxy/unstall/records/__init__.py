"""The vocabulary, and the records and views that the guard emits and everything else reads."""
