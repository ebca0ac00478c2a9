"""Plain values that every stage shares: dtypes, formats, index expressions, layouts, schedules and errors."""
