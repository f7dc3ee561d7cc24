"""What a failed device means for its Node and its pods."""
