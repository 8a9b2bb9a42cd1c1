"""Measures speed (`bench`), servers (`bench --text`) and quality (`eval`)."""
