"""From file to file: planning, streaming and the summary."""
