"""The MPI peers: the benchmark program, and the libraries and settings that it runs with."""
