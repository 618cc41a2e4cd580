"""The products of spectra, and their guards."""
