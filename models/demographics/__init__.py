"""Age and gender from calling features and the social graph (Sarraute et al., arXiv:1901.02932)."""
