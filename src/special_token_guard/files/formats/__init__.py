"""One module for each file format. A format decodes rows and splices edits into them."""
