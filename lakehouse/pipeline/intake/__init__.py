"""From landed files to the raw log, with each row there once, in quarantine, or in a held file."""
