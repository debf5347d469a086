"""A rank's weights, gradients and optimizer state, in whichever tier they are."""
