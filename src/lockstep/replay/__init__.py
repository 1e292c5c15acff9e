"""What `lockstep replay` runs inside the user's script: it trains up to a step, and examines that one."""
