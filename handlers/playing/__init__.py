"""Playing episodes for `Evaluate`: the kinds of environment, the counting, and the video."""
