"""A reader, and perhaps a writer, for each library's files."""
