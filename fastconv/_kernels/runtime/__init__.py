"""What runs a program: built once, with no vector code."""
