"""What the language-model benchmarks share: their inputs, our side and the peers' side."""
