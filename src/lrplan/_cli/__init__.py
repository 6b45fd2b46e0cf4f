"""The `lrplan` command: parse, call the library, draw."""
