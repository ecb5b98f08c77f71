"""Read chat templates as text, without running them."""
