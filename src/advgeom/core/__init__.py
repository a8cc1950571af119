"""What every package needs: errors, validation, progress and serialisation."""
