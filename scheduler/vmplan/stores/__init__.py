"""Where the tables live: SQLite, or memory."""
