"""What is known of the elements of a value: integers (proved), floats (bounded) and masks."""
