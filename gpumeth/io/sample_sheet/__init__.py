"""Sample sheets: reading them, and applying them to a store."""
