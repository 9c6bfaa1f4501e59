"""Selection of weight decay and network size by cross-validation."""
