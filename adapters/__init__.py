"""One module per outside system. Import the one that you need."""
