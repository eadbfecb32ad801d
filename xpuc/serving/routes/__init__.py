"""A file for each kind of model: the fields of its requests, and the work that answers them."""
