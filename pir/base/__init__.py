"""What every layer uses: dtypes, ports, units, files and forks. It needs only NumPy."""
