"""What a control token is, and the registry of known tokens."""
