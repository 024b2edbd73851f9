"""Small tools that know nothing of torch or Lightning."""
