"""Starting, joining, watching and stopping the processes of a job."""
