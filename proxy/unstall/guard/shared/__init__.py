"""What requests share: one request's fate changes how the next is treated."""
