"""Files and batches, kept in SQLite and a folder, or in Redis."""
