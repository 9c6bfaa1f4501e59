"""Selection, crossover and mutation operators."""
