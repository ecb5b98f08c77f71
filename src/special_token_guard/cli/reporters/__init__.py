"""The output formats of `stg scan`."""
