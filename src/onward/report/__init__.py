"""What people read: progress, tables and pages."""
