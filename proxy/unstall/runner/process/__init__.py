"""The command's process: its terminal, its signals, its output and its end."""
