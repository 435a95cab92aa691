"""Where actors live: in Ray actors, or in this process."""
