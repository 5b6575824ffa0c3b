"""What people read: tables, pages and the words for a result."""
