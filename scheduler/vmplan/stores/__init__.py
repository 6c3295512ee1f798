"""Where the tables live: SQLite, PostgreSQL, or memory."""
