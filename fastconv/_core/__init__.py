"""Problems, post-op records, settings and the machine: what every other layer shares."""
