"""Methods that lower the error of a plan, using only unlabelled samples."""
