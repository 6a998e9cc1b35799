"""Pages, pictures and templates."""
