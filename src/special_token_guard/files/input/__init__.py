"""Find, identify, decompress and read input files."""
