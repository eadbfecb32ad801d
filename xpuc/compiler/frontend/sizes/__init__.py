"""Dynamic sizes: their symbols, and what a trace assumed about them."""
