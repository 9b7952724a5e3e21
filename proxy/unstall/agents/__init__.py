"""What is known of each agent: its config files, flags, pitfalls and output."""
