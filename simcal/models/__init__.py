"""One folder per model family: parameters, paths, node surfaces and pricers."""
