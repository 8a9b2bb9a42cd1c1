"""Pipeline stages on other ranks. Rank 0 serves and has the last layers; the rest are workers."""
