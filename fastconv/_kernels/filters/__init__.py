"""Image and signal filters that walk an array row by row."""
