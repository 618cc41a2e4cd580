"""Problems, symbolic sizes, settings and the machine: what every other layer shares."""
