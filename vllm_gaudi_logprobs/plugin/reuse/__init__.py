"""Score reuse: a prefix that scored requests share is computed once."""
