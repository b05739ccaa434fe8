"""Choosing the rows and the recomputing that fit the devices' memory and keep them busy."""
