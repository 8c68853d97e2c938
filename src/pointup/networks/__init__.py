"""The three networks, each defined once, in PyTorch. Attribute names are those of stored parameters."""
