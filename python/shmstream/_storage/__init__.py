"""Directories and URLs: finding, reaching and locking their files."""
