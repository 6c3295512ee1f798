"""Storage for the state's tables: SQLite, PostgreSQL, or memory."""
