"""What a run tells its user: metrics, timings, the progress bar and advice after an error."""
