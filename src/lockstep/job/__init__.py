"""What one process has for a job: its runtime, its copy of the model, and the state that is trained."""
