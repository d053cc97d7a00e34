"""The code that the comparison groups share: building, running, timing and printing."""
