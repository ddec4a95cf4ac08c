"""Self-contained HTML reports, and CSV for spreadsheets. Nothing here knows a kind of model."""
