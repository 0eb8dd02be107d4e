"""From the raw log to the table: the order of changes, and the commit that writes each key's winner."""
