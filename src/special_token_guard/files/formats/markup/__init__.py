"""HTML, XML and YAML: the text that a parser gives a loader, and its location in the file."""
