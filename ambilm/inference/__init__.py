"""A trained model in memory, which scores, fills in and generates text."""
