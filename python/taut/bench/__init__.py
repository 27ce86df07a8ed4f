"""What `taut bench` runs: Taut and its peers on one matrix of models and request sizes."""
