"""From inputs to the outputs' moments, and from those to predictions. Knows no Jacobian."""
