"""Request fields that all protocols share, in every server's spelling."""
