"""Render results as tables, charts and HTML pages."""
