"""Files on disk and on the Hub: atomic writes, the array store, stored names and compiled programs."""
