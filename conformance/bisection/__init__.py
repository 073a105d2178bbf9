"""Find the release of a package that broke a case."""
