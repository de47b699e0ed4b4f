"""Why a fact is not expressed, and whether interventions bear that out."""
