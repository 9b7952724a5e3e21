"""One module for each kind of target. `table` lists them."""
