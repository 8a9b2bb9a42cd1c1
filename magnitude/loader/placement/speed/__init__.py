"""How fast a device is: its measured rates, and their record."""
