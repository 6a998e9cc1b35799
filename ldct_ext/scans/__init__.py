"""Find, read and write CT scans. Nothing here knows of networks."""
