"""`opwright sweep`: a port through many cases, and one report of its accuracy and speed."""
