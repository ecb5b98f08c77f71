"""Code that several test directories share. Import each name from its own module."""
