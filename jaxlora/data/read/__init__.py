"""From files and objects in memory to records."""
