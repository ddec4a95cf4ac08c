"""What a study leaves: its model's folder, report, figures and CSV. Nothing here knows a model."""
