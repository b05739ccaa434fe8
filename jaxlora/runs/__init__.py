"""What a run keeps on disk and shows on screen: its folder, checkpoints, fingerprints, signals and reports."""
