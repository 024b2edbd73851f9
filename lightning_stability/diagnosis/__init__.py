"""Working out why a step failed. Nothing here runs on a healthy step."""
