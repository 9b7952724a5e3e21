"""`--wake-opencode`: the rules in `wake`, and one module for each version of the server's API."""
