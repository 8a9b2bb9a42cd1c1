"""What a cache or weight format costs in quality, against 16 bits."""
