"""What every server does, on any runtime: admit children, pass requests down, add the answers."""
