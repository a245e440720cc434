"""The plug-in host: the part of saltern that has to run inside Salt."""
