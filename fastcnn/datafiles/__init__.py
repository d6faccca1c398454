"""Data files: sources that turn a file or folder into columns, and the choice among those."""
