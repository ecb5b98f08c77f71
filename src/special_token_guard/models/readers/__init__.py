"""One reader for each format in which a model's tokenizer is stored."""
