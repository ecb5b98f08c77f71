"""Write output files atomically, to destinations that lose no data."""
