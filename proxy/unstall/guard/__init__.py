"""Events and time in, actions out: the rules that decide when a stream has stalled. No I/O."""
