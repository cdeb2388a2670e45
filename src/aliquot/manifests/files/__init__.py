"""Files as people save them, into plain objects: encodings, YAML and JSON, and what is usually wrong with them."""
