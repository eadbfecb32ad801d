"""From a traced graph to linalg on tensors."""
