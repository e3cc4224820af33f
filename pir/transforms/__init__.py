"""Functions from functions: gradients, and the rules that override them."""
