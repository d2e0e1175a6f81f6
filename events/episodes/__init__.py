"""Episodes, and the tracker that derives them from steps."""
