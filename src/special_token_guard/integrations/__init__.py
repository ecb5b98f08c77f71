"""Thin adapters between the guard and SDK clients, frameworks and data tools."""
