"""The only code that imports h5py. It runs in other processes, which `library.py` starts and talks to."""
