"""The checks that keep a repair from changing what a file means."""
