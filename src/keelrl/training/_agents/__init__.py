"""Training and playing with several agents: one algorithm and one policy for each group of them."""
