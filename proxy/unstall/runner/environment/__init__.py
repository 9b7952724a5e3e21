"""What sends a command through the proxy: variables, listeners for local servers, and how to take them back."""
