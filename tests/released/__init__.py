"""What each release offered and answered. A folder here is never written again."""
