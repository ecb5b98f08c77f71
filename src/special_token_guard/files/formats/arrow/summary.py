"""Rebuilds `_metadata`, in which Spark and Dask keep the footers of a directory's Parquet files."""

import os

from .schema import pa

import pyarrow.parquet as pq  # isort: skip  # after .schema, which reports a missing extra


def rebuild_summary(path: str) -> bytes | None:
    """Returns the summary at `path` with the current footers; None if they cannot be merged."""
    try:
        old = pq.read_metadata(path)
        names = (old.row_group(index).column(0).file_path for index in range(old.num_row_groups))
        footers = []
        for name in dict.fromkeys(names):
            footers.append(pq.read_metadata(os.path.join(os.path.dirname(path), name)))
            footers[-1].set_file_path(name)
        summary, *others = footers
        for footer in others:
            summary.append_row_groups(footer)
    except pa.ArrowException, OSError, RuntimeError, ValueError:  # RuntimeError: schemas differ
        return None
    output = pa.BufferOutputStream()
    summary.write_metadata_file(output)
    return bytes(output.getvalue())
