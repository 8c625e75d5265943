"""Statistics on plain arrays: paired tests, and scaling laws."""
