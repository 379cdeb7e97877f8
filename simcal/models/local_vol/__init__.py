"""Local vol on an SSVI surface."""
