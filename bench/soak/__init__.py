"""`make soak`: unstall under load, on loopback. Each scenario is bounded, and checks what must hold."""
