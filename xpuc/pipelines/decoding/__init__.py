"""From tokens to the tokens that follow, for the pipelines that write text: searches, engine and decoders."""
