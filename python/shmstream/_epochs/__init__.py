"""Where each pass starts, and how a rank tells its workers."""
