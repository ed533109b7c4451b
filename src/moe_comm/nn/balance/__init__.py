"""Evening out the load: which rank holds which expert, its replicas, and the counts behind that."""
