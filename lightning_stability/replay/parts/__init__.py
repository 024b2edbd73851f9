"""Running a step on parts of a batch, and measuring whether what they give adds up to what the whole gives."""
