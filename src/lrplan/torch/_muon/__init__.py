"""Muon: the momentum of each matrix, orthogonalised."""
