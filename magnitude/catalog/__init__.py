"""Models known by a short id: where their files are, and what running them takes."""
