"""The read-only dashboard: its server, what it shows, and its static files."""
