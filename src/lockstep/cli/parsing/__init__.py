"""From command lines and config files to values."""
