"""Audio classification on clips of varying length, with a memory leak to turn on."""
