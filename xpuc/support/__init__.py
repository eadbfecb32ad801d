"""What any program needs: errors, files, the disk cache, wording. It knows nothing of models."""
