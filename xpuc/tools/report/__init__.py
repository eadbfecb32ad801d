"""The page that `xpuc inspect --html` writes."""
