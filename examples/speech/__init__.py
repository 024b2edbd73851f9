"""Speech enhancement, where one silent crop ends an unguarded run."""
