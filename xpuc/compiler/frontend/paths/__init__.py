"""A Python `if` on a tensor's value: the model is exported once for each path, and the graphs are joined."""
