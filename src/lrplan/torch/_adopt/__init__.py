"""Coming with a script that has an optimizer and a scheduler of its own."""
