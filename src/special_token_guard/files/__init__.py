"""Scan and rewrite files.

`input.discovery` lists the sources and `input.reader` opens them. `scheduler` splits each into
*blocks* that can be processed independently: some JSON lines, an Arrow batch, a text stream. `pool`
runs the blocks and yields their `results` in order. `scan` passes on the findings; `rewrite` stages
the output beside its target, and commits it once the whole run is validated.

Three modules skip text that the matcher has cleared: `ranges` for a large file, `small_files` for a
batch of small ones, and `formats.text_lines` for the lines of any UTF-8 text.

A format only decodes rows and splices changed strings back. The chat traversal alone decides what
is a token in a row (`formats.rows`), so every format gives the same findings.
"""
