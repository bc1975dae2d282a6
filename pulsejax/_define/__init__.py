"""What each node computes, written once in `lax`. Every back end starts from these definitions."""
