"""Where one pod fits best, or why it fits nowhere. No I/O."""
