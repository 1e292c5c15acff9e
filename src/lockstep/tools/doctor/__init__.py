"""`lockstep doctor`: measuring a machine or a cluster, and judging the result."""
