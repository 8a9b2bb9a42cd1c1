"""Graph blocks that drafters share."""
