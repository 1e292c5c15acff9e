"""`lockstep why`: `search` makes the traces, `origins` finds where two of them part, and `explanation` words that."""
