"""Between rows as other libraries keep them and steps: what every reader and writer shares."""
