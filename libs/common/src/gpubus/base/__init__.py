"""What every module may use: errors, settings, quantities and the reading of files."""
