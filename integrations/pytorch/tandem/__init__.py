"""Tandem, a runtime for distributed machine learning. `tandem.torch` brings it to PyTorch."""
