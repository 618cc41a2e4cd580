"""The path of a call: its arguments, the cache of programs, and the resizing of a program."""
