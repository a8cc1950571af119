"""Running a user's model: borrowing it, reading its output, and finding its layers."""
