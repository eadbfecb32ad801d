"""From an exported program to a functional graph of few operators."""
