"""Other libraries: their keywords, and every use of their private names."""
