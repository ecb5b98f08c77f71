"""Parquet and Arrow IPC, through PyArrow."""
