"""Read what each exporter's names and notes tell about a file's tensors."""
