"""Point-to-point transfers of activations and gradients."""
