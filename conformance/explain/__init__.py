"""From a red cell to the place where it goes wrong, and a script that shows it."""
